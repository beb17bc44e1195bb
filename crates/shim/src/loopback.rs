//! Brings up `lo` in a new network namespace, as runc does and libcontainer does not.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use rustix::net::{AddressFamily, SocketType};
use rustix::process::Pid;
use rustix::thread::LinkNameSpaceType;

/// `IFF_UP`, in the type of the field.
const UP: libc::c_short = 1;

/// Does it in the namespace of `pid`, from a thread that then ends.
pub fn bring_up(pid: Pid) -> Result<()> {
    let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
    let inside = move || {
        rustix::thread::move_into_link_name_space(
            namespace.as_fd(),
            Some(LinkNameSpaceType::Network),
        )?;
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::DGRAM, None)?;
        let mut ifr_name = [0; libc::IFNAMSIZ];
        for (place, byte) in ifr_name.iter_mut().zip(*b"lo") {
            *place = libc::c_char::from_ne_bytes([byte]);
        }
        let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_flags: UP };
        let request = libc::ifreq { ifr_name, ifr_ifru };
        // SAFETY: the call takes a `struct ifreq`, which outlives it, and only reads that.
        match unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS, &raw const request) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    let done = std::thread::Builder::new().spawn(inside)?.join();
    done.unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
        .context("cannot bring up the loopback interface")
}
