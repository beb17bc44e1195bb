//! A Wasm guest: its mapped code, and the runtime that drives it through runwasi's `Sandbox`.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::Sandbox;
use tokio::runtime::Builder;
use wasmlsm_confine::files::Confinement;
use wasmlsm_engine::{Code, Gate, Reporter, WasmSandbox, World, cache};
use wasmlsm_policy::{NetAccess, Plan, printable};

use super::{Invocation, NOT_STARTED, descriptors, exit};
use crate::channel::Channel;

pub struct Guest {
    sandbox: WasmSandbox,
    /// What the sandbox holds open.
    descriptors: Vec<RawFd>,
}

impl Guest {
    /// Maps the code and checks its entrypoint. No thread starts, and nothing of the guest runs.
    pub fn map(
        plan: &Plan,
        confinement: &Confinement,
        mut received: impl Iterator<Item = OwnedFd>,
        invocation: &Invocation,
    ) -> Result<Self> {
        let (entry, log) = received.next().zip(received.next()).context("no code has come")?;
        rustix::process::fchdir(entry).context("cannot enter the code cache")?;
        // SAFETY: this is a read-only mount of one cache entry. Only the shim's own compile makes
        // those, in a folder that only root can write to and no rule can reach, and none changes.
        let code =
            unsafe { Code::map(Path::new(cache::CODE)) }.context("cannot map the compiled code")?;
        let mut descriptors = descriptors::open_on(&rustix::fs::stat(cache::CODE)?);
        descriptors.push(log.as_raw_fd());

        let reporter = Reporter::new(plan.policy(), Some(File::from(log)));
        let gate =
            Arc::new(Gate::new(confinement.access.clone(), NetAccess::of(plan.policy()), reporter));
        let world =
            World { gate, preopens: confinement.preopens.clone(), cwd: invocation.cwd.clone() };
        let sandbox = WasmSandbox::new(code, world);
        let checked =
            Builder::new_current_thread().build()?.block_on(sandbox.can_handle(invocation));
        checked.with_context(|| format!("cannot run {}", printable(invocation.file())))?;
        Ok(Self { sandbox, descriptors })
    }

    /// It returns only while `_channel`, which it closes with the rest, is still open.
    pub fn close_all_else_and_run(
        self,
        _channel: &Channel,
        invocation: &Invocation,
    ) -> Result<Infallible> {
        rustix::thread::set_name(c"wasmlsm-guest")?;
        // SAFETY: their owners are further up the stack, and from here on this never returns.
        let closed = unsafe { descriptors::close_all_but(self.descriptors) };
        // File calls then run on this thread, as the guest does.
        let status = closed.and_then(|()| {
            Builder::new_current_thread()
                .enable_all()
                .build()?
                .block_on(self.sandbox.run_wasi(invocation))
        });
        let _ = std::io::stdout().flush();
        exit(status.unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "wasmlsm: {error:#}");
            NOT_STARTED
        }))
    }
}
