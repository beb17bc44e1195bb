//! A task's sandbox as the server keeps it, and how it is sent to each of the task's processes.

use std::fs;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Result, ensure};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use rustix::process::Pid;
use wasmlsm_confine::files::Confinement;
use wasmlsm_engine::MemoryLayout;
use wasmlsm_guest::NetworkConfig;
use wasmlsm_policy::{NetAccess, Plan};

use super::pending_process::PendingProcess;
use crate::audit::AuditThread;
use crate::code::{CodeSource, CompiledCode};
use crate::oci::bundle::Bundle;
use crate::protocol::{PassedFd, SandboxConfig, WasmConfig, Workload};
use crate::sandbox::ResolvedEntrypoint;
use crate::{dns, oci};

/// A task's plan, rulesets, code and audit thread. They are kept after Create for exec'd processes.
pub struct TaskSandbox {
    pub plan: Plan,
    pub confinement: Confinement,
    pub rulesets: Vec<OwnedFd>,
    /// The certificates in the policy's `ca-file`, in PEM.
    pub ca_certificates: String,
    pub code: CodeSource,
    pub audit: AuditThread,
}

/// The part of a sandbox that differs between the processes of a task.
pub struct ProcessSetup<'a> {
    pub spec: &'a Process,
    /// The plan for this process's own entrypoint, which may be of another kind than init's.
    pub plan: Plan,
    pub entrypoint: ResolvedEntrypoint,
    pub confinement: Confinement,
    pub is_init: bool,
    /// Setting this cancels the compile of the process's module.
    pub cancelled: &'a Arc<AtomicBool>,
}

impl TaskSandbox {
    /// Compiles the code of `process` if necessary, sends the process its sandbox, and waits until
    /// it has confined itself.
    pub fn send_config(
        &self,
        bundle: &Bundle,
        process: &PendingProcess,
        setup: ProcessSetup<'_>,
    ) -> Result<()> {
        let ProcessSetup { spec, plan, entrypoint, confinement, is_init, cancelled } = setup;
        // The cache entry must stay locked until the process has mapped it.
        let code;
        let workload = match entrypoint {
            ResolvedEntrypoint::Native(program) => Workload::Native(program),
            ResolvedEntrypoint::Wasm(file) => {
                let (invocation, file) =
                    (oci::process::invocation(spec)?, file.map(WireFd::into_inner));
                let layout = MemoryLayout::for_limit(process.address_space_limit()?);
                code = self.code.code(&invocation, file, is_init, layout, cancelled)?;
                Workload::Wasm(self.wasm_config(bundle, process.pid, &plan, &code)?)
            }
        };
        let rulesets = self.rulesets.iter().map(PassedFd::duplicate).collect::<io::Result<_>>()?;
        process.channel.configure(SandboxConfig { plan, confinement, rulesets, workload })?;
        // Landlock restricts only the thread that asks for it, and the threads that it starts later.
        ensure!(
            process.thread_count()? == 1,
            "the task's process has a thread that Landlock does not restrict"
        );
        Ok(())
    }

    fn wasm_config(
        &self,
        bundle: &Bundle,
        pid: Pid,
        plan: &Plan,
        code: &CompiledCode,
    ) -> Result<WasmConfig> {
        let namespace_of = |process: &str| {
            fs::metadata(format!("/proc/{process}/ns/net")).map(|namespace| namespace.ino())
        };
        let on_node_network = namespace_of("self")? == namespace_of(&pid.to_string())?;
        let access = NetAccess::of(plan.policy());
        let network = NetworkConfig::new(&access, &self.ca_certificates, on_node_network)
            .with_memory_limit_of(pid);
        let resolver = access.has_lookups().then(|| dns::serve(bundle, pid, access)).transpose()?;
        let events = self.audit.sender();
        Ok(WasmConfig {
            network,
            code_directory: PassedFd::duplicate(&code.mount)?,
            event_pipe: PassedFd::duplicate(&events.pipe)?,
            shared_state: PassedFd::duplicate(&events.board)?,
            resolver: resolver.map(PassedFd),
        })
    }
}
