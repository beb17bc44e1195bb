//! A Wasm guest: its mapped code, and the runtime that drives it through runwasi's `Sandbox`.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::Sandbox;
use tokio::runtime::{Builder, Runtime};
use wasmlsm_audit::{Board, Judge};
use wasmlsm_confine::files::Confinement;
use wasmlsm_confine::{bpf, landlock, seccomp};
use wasmlsm_engine::lookup::Resolver;
use wasmlsm_engine::{Code, Gate, Listener, Reporter, Roots, WasmSandbox, World, cache};
use wasmlsm_policy::{Plan, printable};

use crate::{Invocation, Lines, NOT_STARTED, Provisions, descriptors, exit, listener, signals};

/// The most threads that an HTTP server runs guests on.
const SERVER_THREADS: usize = 8;

/// A guest of which nothing has run yet.
pub struct Guest {
    sandbox: WasmSandbox,
    gate: Arc<Gate>,
    /// What the sandbox holds open.
    descriptors: Vec<RawFd>,
    server: Option<Server>,
}

struct Server {
    /// Tells it to stop.
    stopper: UnixStream,
    /// Counted before confinement, which hides the cgroup's limit.
    threads: usize,
}

impl Guest {
    /// Maps the code, and checks its entrypoint. No thread starts, and nothing of the guest runs.
    ///
    /// It leaves the process in another working directory.
    ///
    /// # Safety
    ///
    /// `lines.entry` must be a folder that a [`cache::Cache`] has given, which no rule reaches.
    pub unsafe fn map(
        plan: &Plan,
        confinement: &Confinement,
        provisions: Provisions,
        Lines { entry, outlet, resolver, taint_ruleset }: Lines,
        invocation: &Invocation,
    ) -> Result<Self> {
        let policy = plan.policy();
        let cannot_run = || format!("cannot run {}", printable(invocation.file()));
        rustix::process::fchdir(entry).context("cannot enter the code cache")?;
        // SAFETY: only our own compile makes an entry, and none changes.
        let mapped = unsafe { Code::map_for(Path::new(cache::CODE), policy) };
        let (code, functions) = mapped.with_context(cannot_run)?;
        let mut descriptors = descriptors::open_on(&rustix::fs::stat(cache::CODE)?);
        let lines = resolver.iter().chain(&taint_ruleset).chain([&outlet.pipe]);
        descriptors.extend(lines.map(AsRawFd::as_raw_fd));

        let mut access = confinement.access.clone();
        if !plan.has_landlock() {
            access.set_lacks_landlock();
        }
        let judge = Judge::new(policy, access, confinement.watched.clone());
        let reporter = Reporter::new(policy, Some(File::from(outlet.pipe)));
        let reporter = reporter.sharing(Board::map(outlet.board)?);
        let gate = Gate::of(judge, functions, resolver.map(Resolver), reporter);
        let in_bpf = plan.bpf_taints();
        let gate = gate.when_tainted(move || tell_the_kernel(taint_ruleset.as_ref(), in_bpf));

        let (mut listener, mut server) = (None, None);
        if code.serves_http(invocation) {
            let socket = listener::bind(invocation, &gate, provisions.on_node_network)?;
            let (stop, stopper) = UnixStream::pair()?;
            descriptors.extend([socket.as_raw_fd(), stop.as_raw_fd(), stopper.as_raw_fd()]);
            let threads = std::thread::available_parallelism().map_or(1, usize::from);
            listener = Some(Listener { socket, stop });
            server = Some(Server { stopper, threads: threads.min(SERVER_THREADS) });
        } else {
            let stated = policy.stated();
            anyhow::ensure!(
                stated.startup.is_empty()
                    || !stated.taint.net.is_empty()
                    || !confinement.watched.taint.is_empty(),
                "nothing would ever end the `startup` rules; add a `taint` rule that matches a file which exists, or an address"
            );
        }

        let (preopens, cwd) = (confinement.preopens.clone(), invocation.cwd.clone());
        let roots = Roots::new(provisions.roots.into());
        let gate = Arc::new(gate);
        let world = World { gate: gate.clone(), preopens, cwd, roots };
        let sandbox = WasmSandbox::new(code, world, listener).reusing(policy.http_reuse);
        let checked =
            Builder::new_current_thread().build()?.block_on(sandbox.can_handle(invocation));
        checked.with_context(cannot_run)?;
        Ok(Self { sandbox, gate, descriptors, server })
    }

    /// Has the guest reserve disk space from the process that watches its review, over `socket`.
    pub fn reserve_from(&mut self, socket: UnixStream) {
        self.descriptors.push(socket.as_raw_fd());
        self.gate.reserve_from(socket);
    }

    /// Leaves the process only the engine's descriptors and system calls, and runs the guest.
    ///
    /// Once it has closed anything, it does not return.
    pub fn close_all_else_and_run(self, invocation: &Invocation) -> Result<Infallible> {
        rustix::thread::set_name(c"wasmlsm-guest")?;
        let threads = self.server.map(|Server { stopper, threads }| {
            signals::forward_sigterm(stopper);
            threads
        });
        // SAFETY: their owners are further up the stack, and from here on this never returns.
        let closed = unsafe { descriptors::close_all_but(self.descriptors) };
        let status = closed.and_then(|()| {
            seccomp::allow_only_engine()?;
            crate::heap::trim();
            let runtime = runtime(threads)?;
            let status = runtime.block_on(self.sandbox.run_wasi(invocation));
            // Dropping it would wait for whatever the guest has left running.
            std::mem::forget(runtime);
            status
        });
        let _ = std::io::stdout().flush();
        exit(status.unwrap_or_else(|error| complain(&error)))
    }
}

fn complain(error: &anyhow::Error) -> i32 {
    let _ = writeln!(std::io::stderr(), "wasmlsm: {error:#}");
    NOT_STARTED
}

/// Takes the `startup` rules away in each layer that has them, or ends the process.
fn tell_the_kernel(ruleset: Option<&OwnedFd>, in_bpf: bool) {
    let told = ruleset.map_or(Ok(()), |ruleset| landlock::restrict_all_threads(ruleset.as_fd()));
    let told = told
        .and_then(|()| if in_bpf { bpf::taint_self(std::io::stderr().as_fd()) } else { Ok(()) });
    if let Err(error) = told {
        exit(complain(&error.into()));
    }
}

/// A command runs on this thread, and so do its file calls.
fn runtime(server_threads: Option<usize>) -> std::io::Result<Runtime> {
    match server_threads {
        None => Builder::new_current_thread().enable_all().build(),
        Some(threads) => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}
