//! The spec's capabilities, where libcontainer leaves more.

use anyhow::{Context, Result};
use libcontainer::capabilities::drop_privileges;
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::{Capabilities, LinuxCapabilities, Process};

/// Empties each set that the spec leaves out. Clients write an empty set that way, and
/// libcontainer takes it for "unchanged", which is all that root has.
pub fn empty_omitted_sets(process: &Process) -> Result<()> {
    let given = process.capabilities().as_ref();
    let emptied = |set: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
        given.is_none_or(|given| set(given).is_none()).then(Capabilities::new)
    };
    let mut omitted = LinuxCapabilities::default();
    omitted
        .set_bounding(emptied(LinuxCapabilities::bounding))
        .set_effective(emptied(LinuxCapabilities::effective))
        .set_permitted(emptied(LinuxCapabilities::permitted))
        .set_inheritable(emptied(LinuxCapabilities::inheritable))
        .set_ambient(emptied(LinuxCapabilities::ambient));
    drop_privileges(&omitted, &*create_syscall()).context("cannot drop capabilities")
}
