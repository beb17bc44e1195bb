//! A Wasm guest: its mapped code, and the runtime that drives it through runwasi's `Sandbox`.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::Sandbox;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use wasmlsm_confine::files::Confinement;
use wasmlsm_engine::lookup::Resolver;
use wasmlsm_engine::{Code, Gate, Listener, Reporter, Roots, WasmSandbox, World, cache};
use wasmlsm_policy::{NetAccess, Plan, printable};

use super::{Invocation, NOT_STARTED, descriptors, exit, listener, signals};

/// The most threads that an HTTP server runs guests on.
const SERVER_THREADS: usize = 8;

/// What only a Wasm guest is sent. With it come its code, a pipe to the node's log and, if it may
/// look names up, the line for that.
#[derive(Serialize, Deserialize)]
pub struct Provisions {
    /// TLS roots, in PEM.
    pub roots: String,
    pub on_node_network: bool,
}

pub struct Guest {
    sandbox: WasmSandbox,
    /// What the sandbox holds open.
    descriptors: Vec<RawFd>,
    /// For an HTTP server, what tells it to stop.
    stopper: Option<UnixStream>,
}

impl Guest {
    /// Maps the code, and checks its entrypoint. No thread starts, and nothing of the guest runs.
    pub fn map(
        plan: &Plan,
        confinement: &Confinement,
        provisions: Provisions,
        mut received: impl Iterator<Item = OwnedFd>,
        invocation: &Invocation,
    ) -> Result<Self> {
        let (entry, log) = received.next().zip(received.next()).context("no code has come")?;
        let resolver = received.next();
        rustix::process::fchdir(entry).context("cannot enter the code cache")?;
        // SAFETY: this is a read-only mount of one cache entry. Only the shim's own compile makes
        // those, in a folder that only root can write to and no rule can reach, and none changes.
        let code =
            unsafe { Code::map(Path::new(cache::CODE)) }.context("cannot map the compiled code")?;
        let mut descriptors = descriptors::open_on(&rustix::fs::stat(cache::CODE)?);
        descriptors.extend(resolver.iter().chain([&log]).map(AsRawFd::as_raw_fd));

        let network = NetAccess::of(plan.policy());
        let (mut listener, mut stopper) = (None, None);
        if code.serves_http(invocation) {
            let socket = listener::bind(invocation, &network, provisions.on_node_network)?;
            let (stop, sender) = UnixStream::pair()?;
            descriptors.extend([socket.as_raw_fd(), stop.as_raw_fd(), sender.as_raw_fd()]);
            (listener, stopper) = (Some(Listener { socket, stop }), Some(sender));
        }

        let reporter = Reporter::new(plan.policy(), Some(File::from(log)));
        let gate = Arc::new(Gate::new(
            confinement.access.clone(),
            network,
            resolver.map(Resolver),
            reporter,
        ));
        let (preopens, cwd) = (confinement.preopens.clone(), invocation.cwd.clone());
        let world = World { gate, preopens, cwd, roots: Roots::new(provisions.roots.into()) };
        let sandbox = WasmSandbox::new(code, world, listener);
        let checked =
            Builder::new_current_thread().build()?.block_on(sandbox.can_handle(invocation));
        checked.with_context(|| format!("cannot run {}", printable(invocation.file())))?;
        Ok(Self { sandbox, descriptors, stopper })
    }

    /// Once it has closed anything, it does not return.
    pub fn close_all_else_and_run(self, invocation: &Invocation) -> Result<Infallible> {
        rustix::thread::set_name(c"wasmlsm-guest")?;
        let is_server = self.stopper.map(signals::forward_sigterm).is_some();
        // SAFETY: their owners are further up the stack, and from here on this never returns.
        let closed = unsafe { descriptors::close_all_but(self.descriptors) };
        let status = closed.and_then(|()| Ok(runtime(is_server)?)).and_then(|runtime| {
            let status = runtime.block_on(self.sandbox.run_wasi(invocation));
            // Dropping it would wait for whatever the guest has left running.
            std::mem::forget(runtime);
            status
        });
        let _ = std::io::stdout().flush();
        exit(status.unwrap_or_else(|error| {
            let _ = writeln!(std::io::stderr(), "wasmlsm: {error:#}");
            NOT_STARTED
        }))
    }
}

/// A command runs on this thread, and so do its file calls.
fn runtime(is_server: bool) -> std::io::Result<Runtime> {
    if !is_server {
        return Builder::new_current_thread().enable_all().build();
    }
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(SERVER_THREADS);
    Builder::new_multi_thread().worker_threads(threads).enable_all().build()
}
