//! Drops the capability that a new process was given only to enter its working directory.

use anyhow::{Context, Result};
use oci_spec::runtime::{Capabilities, Capability, LinuxCapabilities, Process};
use rustix::thread::CapabilitySet;

/// Drops `CAP_DAC_READ_SEARCH`, unless the spec grants it.
/// [`crate::oci::process::initial_capabilities`] explains why the process has it.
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
