//! Prepares the audit thread for a native program of its task, and logs an exec that is refused.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use rustix::process::Pid;
use wasmlsm_audit::{Event, Op, Verdict};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_confine::seccomp::Denylist;
use wasmlsm_guest::Invocation;
use wasmlsm_policy::{Mode, Plan};

use super::AuditThread;
use super::calls::{CallMapper, Listener, Observed};
use super::kernel::{self, KernelEvents};
use super::requests::Request;
use crate::oci::bundle::Bundle;
use crate::oci::seccomp;
use crate::sys::lock;

/// The task that a process is exec'd in.
#[derive(Clone, Copy)]
pub struct RunningTask<'a> {
    pub bundle: &'a Bundle,
    pub init: Pid,
    pub plan: &'a Plan,
    pub confinement: &'a Confinement,
}

impl AuditThread {
    /// For a process that will run native code, the calls to observe through a seccomp listener.
    /// Returns `None` if the process needs no listener, not even for denied calls.
    ///
    /// Fails if audit mode has no other source, and observing would override the spec's profile.
    pub fn observed(
        &self,
        bundle: &Bundle,
        plan: &Plan,
        confinement: &Confinement,
    ) -> Result<Option<Observed>> {
        if lock(&self.thread).is_none() {
            return Ok(None);
        }
        let delegates = bundle.linux()?.seccomp().as_ref().is_some_and(seccomp::delegates_calls);
        Ok(match plan.policy().mode {
            Mode::Audit if self.records_native && delegates => Some(Observed::Nothing),
            Mode::Audit if self.records_native => Some(Observed::UnseenByFexit),
            Mode::Audit if delegates => bail!(
                "audit mode cannot observe this native program without overriding its seccomp \
                 profile; remove `SCMP_ACT_TRACE` and `SCMP_ACT_NOTIFY` from the profile"
            ),
            Mode::Audit => {
                Some(Observed::Everything { has_covers: confinement.access.has_covers() })
            }
            // Such a task behaves as under runc, and may want a listener of its own.
            Mode::Enforce if kernel::denies_nothing(plan.policy(), confinement) => None,
            Mode::Enforce => Some(Observed::Nothing),
        })
    }

    /// Answers the notifications of `listener`, whose filter has `denylist` and `observed`. Fails if
    /// the process could not make a listener, and audit mode would record nothing without one.
    pub fn listen(
        &self,
        listener: Option<OwnedFd>,
        denylist: Denylist,
        observed: Observed,
    ) -> Result<()> {
        match (listener, observed) {
            (Some(listener), _) => {
                self.request(Request::Listen(Listener::new(listener, denylist, observed)))
            }
            (None, Observed::Everything { .. }) => bail!(
                "audit mode cannot observe this native program, because a process can have only one \
                 seccomp listener; remove `SCMP_ACT_NOTIFY` from the seccomp profiles of the \
                 container and of containerd"
            ),
            (None, _) => log::info!(
                "a process has no seccomp listener, so its denied calls are not recorded"
            ),
        }
        Ok(())
    }

    /// Makes sure that the denials of a native program in `task` are recorded. Fails if the policy
    /// needs records of it that would not be made.
    pub fn watch_native(&self, task: RunningTask<'_>) -> Result<()> {
        let policy = task.plan.policy();
        ensure!(
            self.records_native
                || policy.mode == Mode::Audit
                || !kernel::needs_allowed_accesses(policy),
            "nothing would record a native program in this Wasm task; run it as a task of its own"
        );
        let mut watches_native = lock(&self.watches_native);
        if !*watches_native {
            let mut kernel =
                KernelEvents::new(task.bundle, task.init, task.plan, task.confinement, true)?;
            kernel.subscribe_if_needed()?;
            self.request(Request::Watch(Box::new(kernel)));
            *watches_native = true;
        }
        Ok(())
    }

    /// Logs that the rules do not let `program` be exec'd.
    pub fn record_refused_program(&self, task: RunningTask<'_>, program: &Program) {
        self.record_with(task, |mapper| mapper.map_refused_program(program));
    }

    /// Logs the denial if the command of `invocation` was not found because a mount covers it.
    pub fn record_covered_program(&self, task: RunningTask<'_>, invocation: &Invocation) {
        let (name, cwd) = (invocation.file(), Path::new(&invocation.cwd));
        let directories = invocation.search_path().split(':').filter(|_| !name.contains('/'));
        let mut paths = directories.chain(["."]).map(|directory| cwd.join(directory).join(name));
        if task.confinement.access.has_covers() {
            self.record_with(task, |mapper| {
                paths.find_map(|path| mapper.map_missing_program(&path))
            });
        }
    }

    /// Logs that the command of `invocation` cannot be exec'd under any file rule, for `reason`.
    pub fn record_refused_exec(&self, invocation: &Invocation, reason: &anyhow::Error) {
        let (path, note) = (Some(invocation.file().into()), Some(format!("{reason:#}")));
        let event = Event { path, note, verdict: Some(Verdict::Denied), ..Event::of(Op::Execute) };
        self.request(Request::Record(Box::new(event)));
    }

    fn record_with<E: IntoIterator<Item = Event>>(
        &self,
        task: RunningTask<'_>,
        events: impl FnOnce(&CallMapper) -> E,
    ) {
        match CallMapper::new(task.init, task.plan, task.confinement) {
            Ok(mapper) => events(&mapper)
                .into_iter()
                .for_each(|event| self.request(Request::Record(Box::new(event)))),
            Err(error) => log::warn!("a refused exec is not recorded: {error:#}"),
        }
    }

    /// A request that comes after the thread has ended is dropped, with the descriptors in it.
    fn request(&self, request: Request) {
        if lock(&self.thread).is_some() {
            self.requests.push(request);
        }
    }
}
