//! The order in which a process confines itself, for the shim and for `wasmlsm run`.
//!
//! [`Sandbox::enter`] is the only place where that order is written, and the only place that makes
//! a [`Confined`]. Running a guest is a method of `Confined<Guest>`. Two other routes exist for
//! compatibility, and this workspace can use neither: the deprecated
//! `Guest::close_all_else_and_run` is a lint error, and `clippy.toml` forbids runwasi's `run_wasi`.

use std::convert::Infallible;
use std::marker::PhantomData;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_confine::{capabilities, landlock, seccomp};
use wasmlsm_policy::Plan;

use crate::guest::{Guest, GuestFds};
use crate::invocation::Invocation;
use crate::network_config::NetworkConfig;

/// A sandbox that has been prepared, and that this process has yet to enter.
pub struct Sandbox<'a> {
    /// How this kernel enforces the policy.
    pub plan: &'a Plan,
    /// The policy's file rules, resolved against the files that the process sees.
    pub confinement: &'a Confinement,
    /// The Landlock rulesets that were built together with `confinement`.
    pub rulesets: Vec<OwnedFd>,
    /// If this is set, each system call with a higher number fails with `ENOSYS`.
    pub newest_known_syscall: Option<u32>,
    /// If this is set, the denied system calls and these are sent to a seccomp listener. The caller
    /// must pass it on, from [`Confined::take_listener`].
    pub observed_calls: Option<Vec<libc::c_long>>,
}

/// A workload, together with the proof that the current thread is confined for it.
pub struct Confined<W> {
    workload: W,
    listener: Option<OwnedFd>,
    /// Landlock restricts only the thread that enters it, so the proof must not be sent to another.
    _not_send: PhantomData<*const ()>,
}

impl Sandbox<'_> {
    /// Confines this process, which must have only one thread. It cannot be undone.
    ///
    /// `load` receives the ruleset that a tainted guest enters later, if there is one.
    fn enter<W>(mut self, load: impl FnOnce(Option<OwnedFd>) -> Result<W>) -> Result<Confined<W>> {
        // 1. Capabilities go first, so that loading has no more privilege than the workload.
        capabilities::limit(self.plan)?;

        // 2. The workload is loaded but does not run. This needs access that the next steps remove:
        //    to the code cache, and to the address of an HTTP listener.
        let taint_ruleset = self.rulesets.pop_if(|_| self.confinement.has_taint_ruleset);
        ensure!(
            !self.plan.has_landlock() || !self.rulesets.is_empty(),
            "the sandbox has no Landlock ruleset, although its plan relies on one"
        );
        let workload = load(taint_ruleset)?;

        // 3. Landlock restricts files and ports.
        for ruleset in self.rulesets {
            landlock::restrict(ruleset.as_fd())?;
        }

        // 4. seccomp closes the system calls that would get round Landlock.
        let denylist = seccomp::Denylist::new(self.plan, self.confinement.guard_truncation)
            .hiding_calls_above(self.newest_known_syscall);
        let listener = match &self.observed_calls {
            Some(observed) => denylist.install_with_listener(observed)?,
            None => denylist.install().map(|()| None)?,
        };

        // A Wasm guest enters a second seccomp filter as it starts, in
        // `Guest::instantiate_and_run`.
        Ok(Confined { workload, listener, _not_send: PhantomData })
    }

    /// Confines this process for the native program that `prepare` returns. `prepare` runs before
    /// Landlock does, so it can read files that the policy does not allow.
    pub fn confine_native(self, prepare: impl FnOnce() -> Program) -> Result<Confined<Program>> {
        self.enter(|_| Ok(prepare()))
    }

    /// Maps the compiled code of a Wasm guest, and confines this process for it.
    ///
    /// # Safety
    ///
    /// `fds.code_directory` must be an entry of a [`wasmlsm_engine::cache::Cache`] that no guest can
    /// write to, because its contents are run as machine code.
    pub unsafe fn confine_guest(
        self,
        network: NetworkConfig,
        fds: GuestFds,
        invocation: &Invocation,
    ) -> Result<Confined<Guest>> {
        let (plan, confinement) = (self.plan, self.confinement);
        // SAFETY: the caller guarantees the same of `fds`.
        self.enter_as_guest(|taint_ruleset| unsafe {
            Guest::load(plan, confinement, network, fds, taint_ruleset, invocation)
        })
    }

    /// Does the same as [`Self::confine_guest`] for the components of a Spin application. They see
    /// nothing of `invocation`.
    ///
    /// # Safety
    ///
    /// The requirements of [`Self::confine_guest`] apply to each directory in `fds.code_directory`.
    pub unsafe fn confine_application(
        self,
        network: NetworkConfig,
        fds: GuestFds<Vec<OwnedFd>>,
        application: &wasmlsm_spin::Application,
        invocation: &Invocation,
    ) -> Result<Confined<Guest>> {
        let (plan, confinement) = (self.plan, self.confinement);
        // SAFETY: the caller guarantees the same of `fds`.
        self.enter_as_guest(|ruleset| unsafe {
            Guest::load_application(
                plan,
                confinement,
                network,
                fds,
                ruleset,
                application,
                invocation,
            )
        })
    }

    fn enter_as_guest(
        self,
        load: impl FnOnce(Option<OwnedFd>) -> Result<Guest>,
    ) -> Result<Confined<Guest>> {
        self.enter(|taint_ruleset| {
            let guest = load(taint_ruleset)?;
            // Loading has entered the cache. WASI tracks the guest's working directory by itself.
            std::env::set_current_dir("/").context("cannot leave the code cache")?;
            Ok(guest)
        })
    }
}

impl<W> Confined<W> {
    /// The workload that this process is confined for.
    pub fn workload(&self) -> &W {
        &self.workload
    }

    /// Takes the seccomp listener. Whoever holds it decides on the denied calls, so this process
    /// must close it before the workload runs.
    pub fn take_listener(&mut self) -> Option<OwnedFd> {
        self.listener.take()
    }
}

impl Confined<Guest> {
    /// Instantiates and runs the guest, and exits with its status. It returns only on an error that
    /// occurs before anything has been closed.
    pub fn run(self, invocation: &Invocation) -> Result<Infallible> {
        self.workload.instantiate_and_run(invocation)
    }
}
