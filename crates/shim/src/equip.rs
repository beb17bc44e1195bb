//! Sends a new process what it needs to confine itself, and waits until it has.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result, ensure};
use oci_spec::runtime::Process;
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::{NetAccess, Plan};

use crate::bundle::Bundle;
use crate::daemon::Containerd;
use crate::helper::Workpiece;
use crate::inside::{Invocation, Payload, Provisions, Setup};
use crate::process::Newborn;
use crate::{code, names, node_log};

/// Where Debian, Fedora, SUSE and Alpine keep the node's TLS roots.
const NODE_ROOTS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// What confines a task, kept for the processes that join it.
pub struct Restraints {
    pub plan: Plan,
    pub confinement: Confinement,
    pub rulesets: Vec<OwnedFd>,
    /// What is in its `ca-file`.
    pub own_roots: String,
    pub store: code::Store,
}

/// One process of a task, and what the helper found out about it.
pub struct Recruit<'a> {
    pub newborn: &'a Newborn,
    pub process: &'a Process,
    pub plan: Plan,
    pub workpiece: Workpiece,
    pub confinement: Confinement,
}

impl Restraints {
    pub fn equip(
        &self,
        containerd: &Containerd,
        bundle: &Bundle,
        recruit: Recruit<'_>,
    ) -> Result<()> {
        let Recruit { newborn, process, plan, workpiece, confinement } = recruit;
        let mut extras = Vec::new();
        let payload = match workpiece {
            Workpiece::Native(program) => Payload::Native(program),
            Workpiece::Wasm(file) => {
                let source = code::Source { containerd, container: &bundle.id, store: &self.store };
                extras.push(
                    source.code(
                        Invocation::of(process)?.file(),
                        file.map(|file| file.into_inner()),
                    )?,
                );
                extras.push(node_log::open(&bundle.id)?);
                let network = NetAccess::of(plan.policy());
                let provisions = self.provisions(newborn, &network)?;
                if network.has_lookups() {
                    extras.push(names::serve(bundle, newborn.pid, network)?);
                }
                Payload::Wasm(provisions)
            }
        };
        let descriptors: Vec<_> = self.rulesets.iter().chain(&extras).map(AsFd::as_fd).collect();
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
        let mut roots = String::new();
        if network
            .ever_allows(wasmlsm_policy::rule::Action::Connect, wasmlsm_policy::rule::Protocol::Tcp)
        {
            let of_node =
                NODE_ROOTS.iter().find_map(|path| fs::read(path).ok()).unwrap_or_default();
            roots = format!("{}\n{}", self.own_roots, String::from_utf8_lossy(&of_node));
        }
        let namespace =
            |owner: &str| fs::metadata(format!("/proc/{owner}/ns/net")).map(|own| own.ino());
        Ok(Provisions {
            roots,
            on_node_network: namespace("self")? == namespace(&newborn.pid.to_string())?,
        })
    }
}
