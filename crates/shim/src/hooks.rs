//! The OCI hooks that we run ourselves. libcontainer runs the others.

use anyhow::Result;
use libcontainer::container::{ContainerStatus, State};
use oci_spec::runtime::Hook;

use crate::bundle::Bundle;

/// Runs `hooks` in order, up to the first that fails.
pub fn run(
    bundle: &Bundle,
    hooks: Vec<Hook>,
    status: ContainerStatus,
    pid: Option<i32>,
) -> Result<()> {
    let mut state = State::new(&bundle.id, status, pid, bundle.path.clone());
    state.annotations = bundle.spec.annotations().clone();
    Ok(libcontainer::hooks::run_hooks(Some(&hooks), Some(&state), None, None)?)
}
