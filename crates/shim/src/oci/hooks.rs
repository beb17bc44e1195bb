//! Runs the `startContainer` and `poststop` hooks. libcontainer runs the other OCI hooks.

use anyhow::Result;
use libcontainer::container::{ContainerStatus, State};
use oci_spec::runtime::Hook;

use super::bundle::Bundle;

/// Runs `hooks` in order, and stops at the first one that fails.
pub fn run(
    bundle: &Bundle,
    hooks: Vec<Hook>,
    status: ContainerStatus,
    pid: Option<i32>,
) -> Result<()> {
    let mut state = State::new(&bundle.id, status, pid, bundle.path.clone());
    state.annotations = bundle.spec.annotations().clone();
    // A hook that runs in the container inherits the task's environment, unless the hook has its
    // own.
    let variables =
        bundle.process()?.env().as_deref().filter(|_| status == ContainerStatus::Created);
    let environment = variables.map(libcontainer::utils::parse_env);
    Ok(libcontainer::hooks::run_hooks(
        Some(&hooks),
        Some(&state),
        None,
        None,
        environment.as_ref(),
    )?)
}
