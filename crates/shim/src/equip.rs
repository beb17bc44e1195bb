//! Sends a new process what it needs to confine itself, and waits until it has.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result, ensure};
use containerd_shimkit::zygote::WireFd;
use oci_spec::runtime::Process;
use wasmlsm_confine::files::Confinement;
use wasmlsm_guest::Provisions;
use wasmlsm_policy::{NetAccess, Plan};

use crate::bundle::Bundle;
use crate::helper::Workpiece;
use crate::inside::{self, Payload, Setup};
use crate::process::Newborn;
use crate::recording::Recording;
use crate::{code, names};

/// What confines a task, kept for the processes that join it.
pub struct Restraints {
    pub plan: Plan,
    pub confinement: Confinement,
    pub rulesets: Vec<OwnedFd>,
    /// What is in its `ca-file`.
    pub own_roots: String,
    pub source: code::Source,
    pub recording: Recording,
}

/// One process of a task, and what the helper found out about it.
pub struct Recruit<'a> {
    pub newborn: &'a Newborn,
    pub process: &'a Process,
    pub plan: Plan,
    pub workpiece: Workpiece,
    pub confinement: Confinement,
    pub is_init: bool,
    /// Set once nobody wants the process any more, which ends its compile.
    pub cancelled: &'a Arc<AtomicBool>,
}

impl Restraints {
    pub fn equip(&self, bundle: &Bundle, recruit: Recruit<'_>) -> Result<()> {
        let Recruit { newborn, process, plan, workpiece, confinement, is_init, cancelled } =
            recruit;
        let (mut code, mut extras) = (None, Vec::new());
        let payload = match workpiece {
            Workpiece::Native(program) => Payload::Native(program),
            Workpiece::Wasm(file) => {
                let (invocation, file) =
                    (inside::invocation(process)?, file.map(WireFd::into_inner));
                code = Some(self.source.code(&invocation, file, is_init, cancelled)?);
                extras.extend(self.recording.outlet()?);
                let network = NetAccess::of(plan.policy());
                let provisions = self.provisions(newborn, &network)?;
                if network.has_lookups() {
                    extras.push(names::serve(bundle, newborn.pid, network)?);
                }
                Payload::Wasm(provisions)
            }
        };
        let descriptors = self.rulesets.iter().chain(code.as_ref().map(|code| &code.mount));
        let descriptors: Vec<_> = descriptors.chain(&extras).map(AsFd::as_fd).collect();
        newborn.channel.send(
            &Setup { plan, confinement, rulesets: self.rulesets.len(), payload },
            &descriptors,
        )?;
        newborn.channel.outcome::<()>()?.context(Newborn::DIED)?;
        ensure!(
            newborn.threads()? == 1,
            "the task's process has a thread that Landlock does not hold"
        );
        Ok(())
    }

    fn provisions(&self, newborn: &Newborn, network: &NetAccess) -> Result<Provisions> {
        let namespace =
            |owner: &str| fs::metadata(format!("/proc/{owner}/ns/net")).map(|own| own.ino());
        let on_node_network = namespace("self")? == namespace(&newborn.pid.to_string())?;
        Ok(Provisions::new(network, &self.own_roots, on_node_network))
    }
}
