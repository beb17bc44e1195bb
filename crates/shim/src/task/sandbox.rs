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
use wasmlsm_confine::seccomp::Denylist;
use wasmlsm_engine::MemoryLayout;
use wasmlsm_guest::NetworkConfig;
use wasmlsm_policy::{NetAccess, Plan};

use super::pending_process::PendingProcess;
use crate::audit::{AuditThread, Observed};
use crate::code::CodeSource;
use crate::dns::Resolver;
use crate::oci;
use crate::oci::bundle::Bundle;
use crate::protocol::{PassedFd, SandboxConfig, WasmCode, WasmConfig, Workload};
use crate::sandbox::ResolvedEntrypoint;
use crate::spin::SpinTask;
use crate::stores::TaskStores;

/// A task's plan, rulesets, code and audit thread. They are kept after Create for exec'd processes.
pub struct TaskSandbox {
    pub plan: Plan,
    pub confinement: Confinement,
    pub rulesets: Vec<OwnedFd>,
    /// The certificates in the policy's `ca-file`, in PEM.
    pub ca_certificates: String,
    pub code: CodeSource,
    pub audit: AuditThread,
    /// This is `None` if the rules allow no lookup.
    pub resolver: Option<Arc<Resolver>>,
    /// This is `None` if the task has no runtime configuration.
    pub stores: Option<TaskStores>,
}

/// The part of a sandbox that differs between the processes of a task.
pub struct ProcessSetup<'a> {
    pub spec: &'a Process,
    /// The plan for this process's own entrypoint, which may be of another kind than init's.
    pub plan: Plan,
    pub entrypoint: ResolvedEntrypoint,
    /// The Spin application that the process runs in place of its command.
    pub spin: Option<&'a SpinTask>,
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
        let ProcessSetup { spec, plan, entrypoint, spin, confinement, is_init, cancelled } = setup;
        // The cache entries must stay locked until the process has mapped them.
        let (module, components);
        let workload = match entrypoint {
            ResolvedEntrypoint::Native(program) => Workload::Native(program),
            ResolvedEntrypoint::Wasm(file) => {
                let (invocation, file) =
                    (oci::process::invocation(spec)?, file.map(WireFd::into_inner));
                let layout = MemoryLayout::for_limit(process.address_space_limit()?);
                let code = if let Some(spin) = spin {
                    components = self.code.application_code(spin, layout, cancelled)?;
                    let directories = (spin.application.components.iter())
                        .map(|component| PassedFd::duplicate(&components[&component.digest].mount))
                        .collect::<io::Result<_>>()?;
                    WasmCode::Application(spin.application.clone().into(), directories)
                } else {
                    module = self.code.code(&invocation, file, is_init, layout, cancelled)?;
                    WasmCode::Module(PassedFd::duplicate(&module.mount)?)
                };
                Workload::Wasm(self.wasm_config(process.pid, &plan, code)?)
            }
        };
        let rulesets = self.rulesets.iter().map(PassedFd::duplicate).collect::<io::Result<_>>()?;
        let runs_native =
            matches!(workload, Workload::Native(_)) || (is_init && bundle.has_start_hooks());
        let observed = match runs_native {
            true => self.audit.observed(bundle, &plan, &self.confinement)?,
            false => None,
        };
        let filter =
            observed.map(|observed| (Denylist::new(&plan, confinement.guard_truncation), observed));
        let observed_calls = observed.map(Observed::calls);
        let config = SandboxConfig { plan, confinement, rulesets, observed_calls, workload };
        let listener = process.channel.configure(config)?;
        if let Some((denylist, observed)) = filter {
            self.audit.listen(listener, denylist, observed)?;
        }
        // Landlock restricts only the thread that asks for it, and the threads that it starts later.
        ensure!(
            process.thread_count()? == 1,
            "the task's process has a thread that Landlock does not restrict"
        );
        Ok(())
    }

    /// Keeps the task from redirecting its own lookups. Call this before any of its code runs.
    pub fn freeze_resolver_files(&self) -> Result<()> {
        let of_stores = self.stores.iter().flat_map(|stores| &stores.resolver);
        self.resolver
            .iter()
            .chain(of_stores)
            .try_for_each(|resolver| resolver.freeze_writable_files())
    }

    fn wasm_config(&self, pid: Pid, plan: &Plan, code: WasmCode) -> Result<WasmConfig> {
        let namespace_of = |process: &str| {
            fs::metadata(format!("/proc/{process}/ns/net")).map(|namespace| namespace.ino())
        };
        let on_node_network = namespace_of("self")? == namespace_of(&pid.to_string())?;
        let access = NetAccess::of(plan.policy());
        let network = NetworkConfig::new(&access, &self.ca_certificates, on_node_network)
            .with_memory_limit_of(pid);
        let resolver = self.resolver.as_ref().map(|resolver| resolver.serve(pid)).transpose()?;
        let events = self.audit.sender();
        Ok(WasmConfig {
            network,
            code,
            event_pipe: PassedFd::duplicate(&events.pipe)?,
            shared_state: PassedFd::duplicate(&events.board)?,
            resolver: resolver.map(PassedFd),
            stores: self
                .stores
                .as_ref()
                .map(|stores| PassedFd::duplicate(&stores.socket))
                .transpose()?,
        })
    }
}
