//! Resolves host names for a Wasm guest, in the task's network namespace and with the task's
//! `/etc/hosts` and `/etc/resolv.conf`.
//!
//! Threads of the server, which is root, receive the guest's queries and check them against the
//! policy. Each lookup runs in a worker that becomes `nobody` before it calls the resolver. This
//! code may call [`crate::worker`], [`crate::oci`] and [`crate::sys`].

mod files;
mod lookup;

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use anyhow::Result;
pub use files::FILES;
use files::ResolverFile;
use lookup::Lookup;
use rustix::process::Pid;
use wasmlsm_confine::bpf::HostAddresses;
use wasmlsm_guest::dns;
use wasmlsm_policy::rule::HostName;
use wasmlsm_policy::{NetAccess, Plan};

use crate::oci::bundle::Bundle;
use crate::sys::lock;
use crate::worker::Job;

/// Answers the lookups of all the Wasm processes of one task.
pub struct Resolver {
    network: NetAccess,
    files: [ResolverFile; 2],
    /// The addresses that the BPF programs allow for the rules with host names.
    host_addresses: Mutex<Option<HostAddresses>>,
}

impl Resolver {
    /// Returns `None` if `plan` allows no lookup. `is_writable` says, for each of [`FILES`],
    /// whether the task could change it.
    pub fn new(bundle: &Bundle, plan: &Plan, is_writable: [bool; 2]) -> Result<Option<Arc<Self>>> {
        let network = NetAccess::of(plan.policy());
        if !network.has_lookups() {
            return Ok(None);
        }
        Self::with_rules(bundle, network, is_writable).map(Some)
    }

    /// A resolver for the task's store process, whose lookups need no rule and allow the task
    /// nothing.
    pub fn for_stores(bundle: &Bundle, is_writable: [bool; 2]) -> Result<Arc<Self>> {
        Self::with_rules(bundle, wasmlsm_guest::stores::lookup_rules(), is_writable)
    }

    fn with_rules(
        bundle: &Bundle,
        network: NetAccess,
        is_writable: [bool; 2],
    ) -> Result<Arc<Self>> {
        let open = |index: usize| ResolverFile::open(bundle, FILES[index], is_writable[index]);
        let files = [open(0)?, open(1)?];
        Ok(Arc::new(Self { network, files, host_addresses: Mutex::default() }))
    }

    /// From now on, adds each answer to the addresses that the BPF programs allow to `cgroup`.
    pub fn allow_answers_in_kernel(&self, cgroup: u64, plan: &Plan) {
        *lock(&self.host_addresses) = Some(HostAddresses::new(cgroup, plan.policy()));
    }

    /// Stops following the files that the task could change. Call this before any of its code runs.
    pub fn freeze_writable_files(&self) -> Result<()> {
        self.files.iter().try_for_each(ResolverFile::freeze_if_writable)
    }

    /// Starts answering the queries of the process `pid`, and returns that process's end of the
    /// socket.
    pub fn serve(self: &Arc<Self>, pid: Pid) -> Result<OwnedFd> {
        self.serve_with(pid, Err)
    }

    /// Does the same as [`Self::serve`], and keeps the host names out of the log.
    pub fn serve_without_logging(self: &Arc<Self>, pid: Pid) -> Result<OwnedFd> {
        self.serve_with(pid, |_| Ok(String::new()))
    }

    fn serve_with(
        self: &Arc<Self>,
        pid: Pid,
        on_error: fn(anyhow::Error) -> Result<String>,
    ) -> Result<OwnedFd> {
        let namespace = File::open(format!("/proc/{pid}/ns/net"))?;
        let (resolver, (server_end, guest_end)) = (self.clone(), dns::socket_pair()?);
        dns::serve(server_end, self.network.clone(), move |name| {
            resolver.resolve(name, &namespace).or_else(on_error)
        })?;
        Ok(guest_end)
    }

    fn resolve(&self, name: &HostName, namespace: &File) -> Result<String> {
        let files = [self.files[0].read()?, self.files[1].read()?];
        let namespace = namespace.try_clone()?.into();
        let answer = Lookup { name: name.clone(), namespace, files }.run_in_worker()?;
        // The kernel must know the addresses before the guest does.
        if let Some(allowed) = &mut *lock(&self.host_addresses) {
            dns::addresses_in(&answer).try_for_each(|address| allowed.add(name, address))?;
        }
        Ok(answer)
    }
}
