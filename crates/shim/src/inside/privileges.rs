//! What a new process gives up that libcontainer leaves it.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, Process};
use rustix::thread::CapabilitySet;

/// Drops the capability with which the process has entered its working directory, unless the spec
/// gives it that one. See [`crate::spec_fixups::process::initial_capabilities`].
pub fn drop_initial_capability(process: &Process) -> Result<()> {
    let is_given = |set: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
        let mut given = process.capabilities().iter().flat_map(set);
        given.any(|given| given.contains(&Capability::DacReadSearch))
    };
    let mut sets = rustix::thread::capabilities(None).context("cannot read the capabilities")?;
    sets.effective.set(CapabilitySet::DAC_READ_SEARCH, is_given(LinuxCapabilities::effective));
    sets.permitted.set(CapabilitySet::DAC_READ_SEARCH, is_given(LinuxCapabilities::permitted));
    rustix::thread::set_capabilities(None, sets).context("cannot drop capabilities")
}

/// In a worker, before it forks: leaves containerd's groups and its session keyring, as runc does.
pub fn leave_groups_and_keyring() -> Result<()> {
    rustix::thread::set_thread_groups(&[]).context("cannot leave the shim's groups")?;
    // SAFETY: the name is a null pointer, which asks for a new keyring that has none.
    let joined = unsafe {
        libc::syscall(
            libc::SYS_keyctl,
            libc::KEYCTL_JOIN_SESSION_KEYRING,
            std::ptr::null::<libc::c_char>(),
        )
    };
    let error = std::io::Error::last_os_error();
    // Where the kernel has no keyrings, or containerd may not use them, a task cannot either.
    if joined < 0 && !matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) {
        return Err(error)
            .context("cannot make a session keyring; raise `kernel.keys.root_maxkeys`");
    }
    Ok(())
}
