//! Brings up `lo` in a new network namespace. runc does this, and libcontainer does not.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;
use rustix::thread::LinkNameSpaceType;

/// The flag `IFF_UP`, in the type that `struct ifreq` uses for flags.
const UP: libc::c_short = 1;

/// Brings up `lo` in the network namespace of `pid`. A short-lived thread does it, so that no
/// thread of the server stays in that namespace.
pub fn bring_up(pid: Pid) -> Result<()> {
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    let set_up = move || {
        rustix::thread::move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (character, byte) in ifr_name.iter_mut().zip(*b"lo") {
            *character = libc::c_char::from_ne_bytes([byte]);
        }
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: UP };
        let request = libc::ifreq { ifr_name, ifr_ifru };
        // SAFETY: this ioctl only reads the `struct ifreq`, which outlives the call.
        match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    let done = std::thread::Builder::new().spawn(set_up)?.join();
    done.unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
        .context("cannot bring up the loopback interface")
}
