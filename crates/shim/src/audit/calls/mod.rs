//! Turns a native program's system calls into audit events, where no LSM hook reports them.
//!
//! | Calls | Source | Code |
//! |---|---|---|
//! | Those that seccomp denies | A seccomp notification, answered with the error | [`listener`] |
//! | In audit mode, all that rules govern | A seccomp notification, and the call continues | [`listener`] |
//! | Those that a mount has made fail | A BPF program | [`CallMapper::map_failed_call`] |
//!
//! A task can change a path or an address after the shim has read it. This code therefore only
//! describes calls. Nothing that it reads from the task decides whether a call is allowed.

mod caller;
mod container_root;
mod exit_tracepoint;
mod file_call;
mod files;
mod listener;
mod sockets;
mod table;

use anyhow::Result;
use caller::Caller;
use container_root::ContainerRoot;
pub use exit_tracepoint::ExitTracepoint;
pub use listener::{Listener, Observed};
use rustix::process::Pid;
pub use table::failing_calls;
use wasmlsm_audit::KernelEventMapper;
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{Plan, Workload};

/// Explains the system calls of one task, using its rules and its files.
pub struct CallMapper {
    pub operations: KernelEventMapper,
    root: ContainerRoot,
    /// The pid of init in the container, if it is a Wasm guest. The gate reports that one's calls.
    wasm_pid: Option<u32>,
    /// Whether the cgroup BPF programs report the addresses that the task uses.
    cgroup_reports_addresses: bool,
    /// What the task's own rules allow, for the sockets that audit mode allows anyway.
    requests_every_socket: bool,
    requests_interfaces: bool,
}

impl CallMapper {
    /// `init` must still run our own code, so that its root directory is the container's.
    pub fn new(init: Pid, plan: &Plan, confinement: &Confinement) -> Result<Self> {
        let (policy, is_wasm) = (plan.policy(), plan.workload() == Workload::Wasm);
        let requested = policy.requested();
        let evaluator =
            Evaluator::new(policy, confinement.access.clone(), confinement.watched.clone());
        let wasm_init = is_wasm.then(|| Caller::of(init.as_raw_pid().cast_unsigned()));
        Ok(Self {
            operations: KernelEventMapper::new(evaluator, plan.is_registered()),
            root: ContainerRoot::of(init)?,
            wasm_pid: wasm_init.flatten().map(|init| init.pid_in_container),
            cgroup_reports_addresses: !is_wasm && plan.cgroup_programs().addresses,
            requests_every_socket: requested.every_socket && requested.deny.net.is_empty(),
            requests_interfaces: requested.every_socket || requested.lists_interfaces(),
        })
    }

    fn evaluator(&self) -> &Evaluator {
        self.operations.evaluator()
    }
}

/// An argument of the C type `int`, of which the kernel ignores the upper half.
#[expect(clippy::cast_possible_truncation)]
fn as_int(argument: u64) -> libc::c_int {
    argument as libc::c_int
}
