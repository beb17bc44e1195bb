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
}

/// A workload, together with the proof that the current thread is confined for it.
pub struct Confined<W> {
    workload: W,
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

        // 4. seccomp closes the system calls that would get round Landlock. When two filters both
        //    return an error, the kernel uses that of the later one.
        if let Some(newest) = self.newest_known_syscall {
            seccomp::hide_calls_above(newest).context("cannot apply the seccomp profile")?;
        }
        seccomp::install(self.plan, self.confinement.guard_truncation)?;

        // A Wasm guest enters a second seccomp filter as it starts, in
        // `Guest::instantiate_and_run`.
        Ok(Confined { workload, _not_send: PhantomData })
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
        self.enter(|taint_ruleset| {
            // SAFETY: the caller guarantees the same of `fds`.
            let guest =
                unsafe { Guest::load(plan, confinement, network, fds, taint_ruleset, invocation) }?;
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
}

impl Confined<Guest> {
    /// Instantiates and runs the guest, and exits with its status. It returns only on an error that
    /// occurs before anything has been closed.
    pub fn run(self, invocation: &Invocation) -> Result<Infallible> {
        self.workload.instantiate_and_run(invocation)
    }
}
