//! What a worker does before it forks a process into a container, for both Create and exec.

use std::ffi::{c_char, c_int};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, ensure};
use containerd_shimkit::zygote::WireFd;
use serde::{Deserialize, Serialize};

/// The descriptors that a new process starts with.
#[derive(Serialize, Deserialize)]
pub struct ChildFds {
    /// The process's end of the socket to the server.
    pub channel: WireFd<OwnedFd>,
    pub stdio: [WireFd<OwnedFd>; 3],
}

/// Gives up the state that a container's process must not inherit from this worker.
pub fn prepare_to_fork() -> Result<()> {
    disable_user_lookups()?;
    leave_groups_and_keyring()
}

/// Keeps glibc from reading the container's user database.
///
/// libcontainer looks the user up inside the container, before any confinement. The image's
/// `nsswitch.conf` could make glibc load a library of the image, and its `passwd` could be a FIFO.
fn disable_user_lookups() -> Result<()> {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both arguments are static C strings, and a worker has no other thread.
    let result = unsafe { __nss_configure_lookup(c"passwd".as_ptr(), c"dns".as_ptr()) };
    ensure!(result == 0, "cannot configure the lookup of users");
    // The `dns` service knows no users. Before glibc 2.34 it is a shared library, so one lookup is
    // made now, which loads the node's copy.
    libcontainer::utils::get_user_home(0);
    Ok(())
}

/// Leaves containerd's supplementary groups and its session keyring, as runc does.
fn leave_groups_and_keyring() -> Result<()> {
    rustix::thread::set_thread_groups(&[]).context("cannot leave the shim's groups")?;
    // SAFETY: the name is a null pointer, which asks for a new anonymous keyring.
    let joined = unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_JOIN_SESSION_KEYRING,
            std::ptr::null::<libc::c_char>(),
        )
    };
    let error = std::io::Error::last_os_error();
    // If the kernel has no keyrings or containerd may not use them, a task cannot use them either.
    if joined < 0 && !matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) {
        return Err(error)
            .context("cannot make a session keyring; raise `kernel.keys.root_maxkeys`");
    }
    Ok(())
}
