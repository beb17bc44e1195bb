//! Gives a Wasm task the key-value stores of the runtime configuration that its client has mounted.
//!
//! The server reads the file, and the task cannot. If a store is in Redis, a worker becomes the
//! task's store process: it enters the task's network namespace, becomes `nobody`, and serves the
//! guest until the task is deleted. This code may call [`crate::dns`], [`crate::worker`] and
//! [`crate::oci`].

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use rustix::process::{Pid, Resource, Rlimit};
use rustix::thread::LinkNameSpaceType;
use serde::{Deserialize, Serialize};
use wasmlsm_confine::{capabilities, seccomp};
use wasmlsm_guest::dns;
use wasmlsm_guest::stores::{self, RuntimeConfig, StoreServer};
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{Policy, Rights};
use wasmlsm_spin::Application;

use crate::dns::Resolver;
use crate::oci::bundle::Bundle;
use crate::worker::Job;

/// Where SpinKube mounts the runtime configuration.
const PATH: &str = "/runtime-config.toml";
/// The most memory of a store process. The task's own limit does not apply to it, because in the
/// task's cgroup it would be subject to the task's network rules.
const MAX_MEMORY: u64 = 512 << 20;

/// The contents of a task's runtime configuration.
pub struct ConfigFile<'a> {
    bytes: Vec<u8>,
    application: Option<&'a Application>,
}

/// The stores of one task.
pub struct TaskStores {
    /// The end of the socket that each of the task's Wasm processes gets.
    pub socket: OwnedFd,
    /// Answers the store process's lookups, if there is such a process.
    pub resolver: Option<Arc<Resolver>>,
}

impl<'a> ConfigFile<'a> {
    /// Only a file that the client has mounted is used, because an image alone must not make the
    /// node connect anywhere. Unless the task is a Spin `application`, a file that mentions no store
    /// is left to the task.
    pub fn read(bundle: &Bundle, application: Option<&'a Application>) -> Result<Option<Self>> {
        let Some(source) = bundle.source_of(Path::new(PATH))? else {
            // An application that lists an undefined store must fail before it is compiled.
            return stores::parse(&[], application).map(|_| None);
        };
        let bytes = RuntimeConfig::read(&source).with_context(|| format!("cannot read {PATH}"))?;
        let is_used = application.is_some() || RuntimeConfig::mentions_stores(&bytes);
        Ok(is_used.then_some(Self { bytes, application }))
    }

    /// The exception that hides the file from the task, whatever its other rules allow.
    pub fn exception(&self) -> FileRule {
        FileRule::new(RulePath::of(Path::new(PATH)), Rights::all(), false)
    }

    /// Parses the file, and starts the store process next to `init` if a store needs one.
    pub fn start(
        self,
        bundle: &Bundle,
        init: Pid,
        (policy, ca_certificates): (&Policy, &str),
        can_change_resolver_files: [bool; 2],
    ) -> Result<TaskStores> {
        let config = stores::parse(&self.bytes, self.application);
        let config = config.with_context(|| format!("cannot use {PATH}"))?;
        let (server_end, socket) = dns::socket_pair()?;
        config.announce(&server_end)?;
        if !config.has_servers() {
            return Ok(TaskStores { socket, resolver: None });
        }
        let resolver = Resolver::for_stores(bundle, can_change_resolver_files)?;
        let job = ServeStores {
            server: stores::server(config, policy, ca_certificates),
            namespace: File::open(format!("/proc/{init}/ns/net"))?.into(),
            socket: server_end.into(),
            lookups: resolver.serve_without_logging(init)?.into(),
        };
        let id = bundle.id.clone();
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = job.run_in_worker() {
                log::warn!("task {id}: its store process has failed: {error:#}");
            }
        })?;
        Ok(TaskStores { socket, resolver: Some(resolver) })
    }
}

/// The job of the store process. It ends when the last copy of [`TaskStores::socket`] is closed.
#[derive(Serialize, Deserialize)]
struct ServeStores {
    server: StoreServer,
    namespace: WireFd<File>,
    socket: WireFd<OwnedFd>,
    lookups: WireFd<OwnedFd>,
}

impl Job for ServeStores {
    type Output = ();

    fn execute(self) -> Result<()> {
        rustix::thread::set_name(c"wasmlsm-stores")?;
        let network = Some(LinkNameSpaceType::Network);
        rustix::thread::move_into_link_name_space(self.namespace.as_fd(), network)?;
        let limit = Rlimit { current: Some(MAX_MEMORY), maximum: Some(MAX_MEMORY) };
        rustix::process::setrlimit(Resource::Data, limit)?;
        // Both the guest's requests and the server's replies are untrusted input.
        capabilities::become_nobody()?;
        seccomp::allow_only_engine()?;
        stores::serve(self.server, self.socket.into_inner(), self.lookups.into_inner())
    }
}
