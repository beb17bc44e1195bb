//! Loads a Wasm guest's compiled code, and runs it through runwasi's `Sandbox` trait.

use std::convert::Infallible;
use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use containerd_shim_wasm::sandbox::Sandbox as _;
use tokio::runtime::{Builder, Runtime};
use wasmlsm_audit::{EventSender, SharedState};
use wasmlsm_confine::files::Confinement;
use wasmlsm_confine::{bpf, landlock, seccomp};
use wasmlsm_engine::lookup::Resolver;
use wasmlsm_engine::{
    Code, Functions, Gate, GuestContext, LinkedApplication, Listener, ProcessLimits, Reporter,
    TlsRoots, WasmSandbox, cache,
};
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::{Plan, printable};
use wasmlsm_services::Stores;

use crate::exit::{NOT_STARTED, exit};
use crate::invocation::Invocation;
use crate::network_config::NetworkConfig;
use crate::{descriptors, listener, pagemap, process_limits, signals, spin};

/// The most threads that an HTTP server serves connections on. As many guests may compute at once.
const MAX_SERVER_THREADS: usize = 8;

/// The descriptors that connect a guest's process to the world outside its sandbox.
pub struct GuestFds<C = OwnedFd> {
    /// The directory of the cache entry that contains the compiled code. An application has one for
    /// each component, in the same order.
    pub code_directory: C,
    /// Where the gate sends its audit events.
    pub events: EventSender,
    /// The socket to [`crate::dns::serve`], if the policy allows lookups.
    pub resolver: Option<OwnedFd>,
    /// The socket on which the gate reserves disk space, if `wasmlsm run` holds the guest's changes
    /// for review.
    pub review: Option<UnixStream>,
    /// The socket to [`crate::stores::serve`], if the task has a runtime configuration.
    pub stores: Option<OwnedFd>,
}

/// The rest of [`GuestFds`], for use once the code has been mapped.
struct Channels {
    events: EventSender,
    resolver: Option<OwnedFd>,
    review: Option<UnixStream>,
    stores: Arc<Stores>,
}

impl GuestFds<()> {
    /// Adds the code to descriptors that were gathered before its kind was known.
    pub fn with_code<C>(self, code_directory: C) -> GuestFds<C> {
        let Self { code_directory: (), events, resolver, review, stores } = self;
        GuestFds { code_directory, events, resolver, review, stores }
    }
}

impl<C> GuestFds<C> {
    fn split(self) -> Result<(C, Channels)> {
        let Self { code_directory, events, resolver, review, stores } = self;
        Ok((
            code_directory,
            Channels { events, resolver, review, stores: Stores::connect(stores)? },
        ))
    }
}

/// Code that has been mapped.
struct Mapped {
    program: Program,
    /// Locates the functions of the task's function rules. An application has its own for each
    /// component.
    functions: Functions,
    /// The descriptors that Wasmtime keeps for the code.
    descriptors: Vec<RawFd>,
    /// The start of an error about the code.
    cannot_run: String,
}

enum Program {
    Code(Code),
    /// A Spin application, and the address on which it asks to listen.
    Application(LinkedApplication, SocketAddr),
}

/// A guest whose code is mapped, and none of which has run. [`crate::Confined::run`] runs it.
pub struct Guest {
    sandbox: WasmSandbox,
    /// The descriptors that the engine uses. All others are closed before the guest runs.
    descriptors: Vec<RawFd>,
    server: Option<Server>,
}

struct Server {
    /// Shutting this socket down tells the server to stop.
    stop_socket: UnixStream,
    /// This is computed before confinement, which hides the cgroup's CPU limit.
    threads: usize,
}

impl Guest {
    /// Maps the code and checks its entrypoint, without starting a thread or running any of it.
    /// The process's working directory is the cache entry afterwards.
    ///
    /// # Safety
    ///
    /// `code_directory` must be an entry of a [`cache::Cache`] that no guest can write to.
    pub(crate) unsafe fn load(
        plan: &Plan,
        confinement: &Confinement,
        network: NetworkConfig,
        fds: GuestFds,
        taint_ruleset: Option<OwnedFd>,
        invocation: &Invocation,
    ) -> Result<Self> {
        let cannot_run = format!("cannot run {}", printable(invocation.file()));
        let (entry, channels) = fds.split()?;
        pagemap::offer_to_engine(network.memory_limit);
        rustix::process::fchdir(entry).context("cannot enter the code cache")?;
        // SAFETY: only our own compiler writes an entry, and an entry never changes.
        let mapped = unsafe { Code::map_for(Path::new(cache::CODE_FILE), plan.policy()) };
        let (code, functions) = mapped.context(cannot_run.clone())?;
        let descriptors = descriptors::open_on(&[rustix::fs::stat(cache::CODE_FILE)?]);
        let mapped = Mapped { program: Program::Code(code), functions, descriptors, cannot_run };
        Self::assemble(mapped, plan, confinement, network, channels, taint_ruleset, invocation)
    }

    /// Does the same as [`Self::load`] for a Spin application.
    ///
    /// # Safety
    ///
    /// The requirements of [`Self::load`] apply to each directory.
    pub(crate) unsafe fn load_application(
        plan: &Plan,
        confinement: &Confinement,
        network: NetworkConfig,
        fds: GuestFds<Vec<OwnedFd>>,
        taint_ruleset: Option<OwnedFd>,
        application: &wasmlsm_spin::Application,
        invocation: &Invocation,
    ) -> Result<Self> {
        let cannot_run = "cannot run the Spin application".to_owned();
        let (entries, channels) = fds.split()?;
        pagemap::offer_to_engine(network.memory_limit);
        // SAFETY: the caller guarantees the same of `entries`.
        let mapped = unsafe {
            spin::map(application, entries, &confinement.preopens, &channels.stores, plan.policy())
        };
        let (linked, descriptors) = mapped.context(cannot_run.clone())?;
        let program = Program::Application(linked, application.listen);
        let mapped = Mapped { program, functions: Functions::default(), descriptors, cannot_run };
        Self::assemble(mapped, plan, confinement, network, channels, taint_ruleset, invocation)
    }

    /// Puts the gate in front of mapped code, and binds the listener if the code serves HTTP.
    fn assemble(
        Mapped { program, functions, mut descriptors, cannot_run }: Mapped,
        plan: &Plan,
        confinement: &Confinement,
        network: NetworkConfig,
        Channels { events, resolver, review, stores }: Channels,
        taint_ruleset: Option<OwnedFd>,
        invocation: &Invocation,
    ) -> Result<Self> {
        let policy = plan.policy();
        let in_use = resolver.iter().chain(&taint_ruleset).chain(stores.socket());
        let in_use = in_use.chain([&events.pipe]);
        descriptors.extend(in_use.map(AsRawFd::as_raw_fd));
        descriptors.extend(review.as_ref().map(AsRawFd::as_raw_fd));

        let mut access = confinement.access.clone();
        if !plan.has_landlock() {
            access.set_lacks_landlock();
        }
        let evaluator = Evaluator::new(policy, access, confinement.watched.clone());
        let reporter = Reporter::new(policy, Some(File::from(events.pipe)));
        let reporter = reporter.with_shared_state(SharedState::map(events.board)?);
        let gate = Gate::with_evaluator(evaluator, functions, resolver.map(Resolver), reporter);
        let in_bpf = plan.bpf_enforces_taint();
        let gate = gate.when_tainted(move || revoke_startup_rules(taint_ruleset.as_ref(), in_bpf));

        let (mut listener, mut server, mut limits) = (None, None, ProcessLimits::default());
        let (serves_http, address) = match &program {
            Program::Code(code) => (code.serves_http(invocation), None),
            Program::Application(_, address) => (true, Some(*address)),
        };
        if serves_http {
            let socket = listener::bind(
                policy.http.listen,
                address,
                invocation,
                &gate,
                &confinement.watched.hints.acceptance,
                network.on_node_network,
            )?;
            limits = process_limits::prepare(&policy.http, network.memory_limit);
            let (stop, stop_socket) = UnixStream::pair()?;
            descriptors.extend([socket.as_raw_fd(), stop.as_raw_fd(), stop_socket.as_raw_fd()]);
            descriptors.extend(pagemap::descriptor());
            let threads = std::thread::available_parallelism().map_or(1, usize::from);
            listener = Some(Listener { socket, stop });
            server = Some(Server { stop_socket, threads: threads.min(MAX_SERVER_THREADS) });
        } else {
            let stated = policy.requested();
            anyhow::ensure!(
                stated.startup.is_empty()
                    || !stated.taint.net.is_empty()
                    || !confinement.watched.taint.is_empty(),
                "nothing would ever end the `startup` rules; add a `taint` rule that matches a file which exists, or an address"
            );
        }

        let cwd = invocation.cwd.clone();
        let preopens = confinement.preopens_for(cwd.as_ref());
        let roots = TlsRoots::new(network.roots.into());
        if let Some(socket) = review {
            gate.reserve_from(socket);
        }
        let gate = Arc::new(gate);
        let context = GuestContext { gate, preopens, cwd, roots };
        let sandbox = match program {
            Program::Code(code) => WasmSandbox::new(code, context, listener).with_stores(stores),
            Program::Application(linked, _) => {
                WasmSandbox::for_application(linked, context, listener)
            }
        };
        let sandbox = sandbox.reusing(policy.http_reuse).limited_by(policy.http.clone(), limits);
        let checked =
            Builder::new_current_thread().build()?.block_on(sandbox.can_handle(invocation));
        checked.context(cannot_run)?;
        Ok(Self { sandbox, descriptors, server })
    }

    /// Closes the descriptors that the engine does not use, forbids the system calls that it does
    /// not need, and then instantiates the guest. Once it has closed anything, it exits and does
    /// not return.
    #[expect(clippy::disallowed_methods, reason = "this is the one place where a guest is run")]
    pub(crate) fn instantiate_and_run(self, invocation: &Invocation) -> Result<Infallible> {
        rustix::thread::set_name(c"wasmlsm-guest")?;
        let threads = self.server.map(|Server { stop_socket, threads }| {
            signals::drain_on_stop_signals(stop_socket);
            threads
        });
        // SAFETY: the owners of the closed descriptors are further up the stack, and from here on
        // this function never returns to them.
        let closed = unsafe { descriptors::close_all_but(self.descriptors) };
        let status = closed.and_then(|()| {
            seccomp::allow_only_engine()?;
            crate::heap::trim();
            let runtime = runtime(threads)?;
            let status = runtime.block_on(self.sandbox.run_wasi(invocation));
            // Dropping the runtime would wait for the work that the guest has left running.
            std::mem::forget(runtime);
            status
        });
        // A server has flushed stdout itself, with a timeout, since a blocked request may hold it.
        if threads.is_none() {
            let _ = std::io::stdout().flush();
        }
        exit(status.unwrap_or_else(|error| report_failure(&error)))
    }
}

fn report_failure(error: &anyhow::Error) -> i32 {
    let _ = writeln!(std::io::stderr(), "wasmlsm: {error:#}");
    NOT_STARTED
}

/// Removes the `startup` rules from Landlock and from the BPF LSM when the guest becomes tainted.
/// If that fails, the process exits, because it must not go on with those rules.
fn revoke_startup_rules(ruleset: Option<&OwnedFd>, in_bpf: bool) {
    let revoked = ruleset.map_or(Ok(()), |ruleset| landlock::restrict_all_threads(ruleset.as_fd()));
    let revoked = revoked
        .and_then(|()| if in_bpf { bpf::taint_self(std::io::stderr().as_fd()) } else { Ok(()) });
    if let Err(error) = revoked {
        exit(report_failure(&error.into()));
    }
}

/// Builds the Tokio runtime. A command and its file calls run on the current thread.
fn runtime(server_threads: Option<usize>) -> std::io::Result<Runtime> {
    match server_threads {
        None => Builder::new_current_thread().enable_all().build(),
        Some(threads) => Builder::new_multi_thread().worker_threads(threads).enable_all().build(),
    }
}
