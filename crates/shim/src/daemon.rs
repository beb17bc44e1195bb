//! The three ways that containerd runs a shim: `start`, the server that it leaves, and `delete`.

use std::env;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result};
use command_fds::{CommandFdExt, FdMapping};
use containerd_shim::api::DeleteResponse;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, ExitSignal, Flags, Shim, StartOpts, util};
use containerd_shimkit::zygote::Zygote;
use rustix::process::Pid;

use crate::bootstrap::{EVENTS_ADDRESS, StartRequest};
use crate::bundle::Bundle;
use crate::events::Events;
use crate::service::Service;
use crate::{reaper, socket, teardown};

/// Where `containerd_shim` expects the server's listener.
const LISTENER: RawFd = 3;
/// The server keeps only these of containerd's variables, since each task starts as a copy of it.
const ENVIRONMENT: [&str; 3] = ["PATH", "RUST_LOG", "XDG_RUNTIME_DIR"];

/// The containerd that a shim works for.
#[derive(Debug, Clone)]
pub struct Containerd {
    pub address: String,
    pub namespace: String,
}

/// The `start` action, which containerd runs in the bundle.
pub fn start(flags: &Flags) -> Result<()> {
    let mut stdin = Vec::new();
    io::stdin().read_to_end(&mut stdin).context("cannot read containerd's request")?;
    let request = StartRequest::parse(&stdin, flags, env::var(EVENTS_ADDRESS).unwrap_or_default())?;
    let address = find_or_spawn_server(&request)?;
    let mut stdout = io::stdout();
    stdout.write_all(&request.reply(address))?;
    Ok(stdout.flush()?)
}

/// The server, or the `delete` action.
pub fn run(flags: &Flags) -> Result<()> {
    if flags.action.is_empty() {
        // The name would be the number of the descriptor that `spawn_server` ran.
        rustix::thread::set_name(c"containerd-shim")?;
        // SAFETY: `spawn_server` has left it open, and nothing closes it in this process.
        let listener = unsafe { BorrowedFd::borrow_raw(LISTENER) };
        rustix::io::fcntl_setfd(listener, rustix::io::FdFlags::CLOEXEC)?;
        // Before any thread, signal handler or task exists, so that workers inherit none.
        Zygote::global().try_run(close_listener, ())?;
        wasmlsm_guest::heap::share_among_threads();
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        reaper::start()?;
    }
    // That reaper loses a process that a real-time signal ends.
    let config = Config { no_reaper: true, no_sub_reaper: true, ..Config::default() };
    containerd_shim::run::<Daemon>(crate::RUNTIME, Some(config));
    Ok(())
}

fn close_listener((): ()) {
    // SAFETY: the zygote has inherited this descriptor, and nothing in it owns or uses it.
    drop(unsafe { OwnedFd::from_raw_fd(LISTENER) });
}

struct Daemon {
    id: String,
    bundle: PathBuf,
    containerd: Containerd,
    events: Events,
    exit: Arc<ExitSignal>,
}

impl Shim for Daemon {
    type T = Service;

    fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        let Flags { id, bundle, address, namespace, .. } = flags;
        Self {
            id: id.clone(),
            bundle: if bundle.is_empty() { ".".into() } else { bundle.into() },
            containerd: Containerd { address: address.clone(), namespace: namespace.clone() },
            events: Events::new(env::var(EVENTS_ADDRESS).unwrap_or_default(), namespace.clone()),
            exit: Arc::default(),
        }
    }

    fn start_shim(&mut self, _: StartOpts) -> containerd_shim::Result<String> {
        unreachable!("`start` bypasses `containerd_shim`, which knows only the old protocol")
    }

    fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        let pid = teardown::after_dead_shim(&self.id, &self.containerd.namespace, &self.bundle);
        Ok(DeleteResponse {
            pid: pid.map_err(other)?,
            exit_status: 128 + libc::SIGKILL.cast_unsigned(),
            exited_at: Some(util::timestamp()?).into(),
            ..Default::default()
        })
    }

    fn create_task_service(&self, _: RemotePublisher) -> Service {
        self.events.start();
        Service::new(self.containerd.clone(), self.events.clone(), self.exit.clone())
    }

    fn wait(&mut self) {
        self.exit.wait();
        self.events.flush();
        // The server would wait for containerd to hang up, which in turn waits for us.
        std::process::exit(0);
    }
}

/// The containers of a pod share one server.
fn find_or_spawn_server(request: &StartRequest) -> Result<String> {
    let group = Bundle::group(Path::new(".")).unwrap_or_else(|| request.id.clone());
    let address = request.socket_address(&group);
    util::write_address(&address)?;
    if let Some(listener) = socket::claim(&address, &request.id)? {
        let server = spawn_server(request, &listener).inspect_err(|_| socket::remove(&address))?;
        // Without it the task is as safe, and at worst a dead socket stays.
        let _ = socket::mind_until_first_client(&listener, &address, server);
    }
    Ok(address)
}

fn spawn_server(request: &StartRequest, listener: &UnixListener) -> Result<Pid> {
    // A Wasm task runs in a copy of the server, and so can get at the file that it runs from.
    let program = env::current_exe()?;
    let read_only = wasmlsm_confine::mount::detached_read_only(&program)?;
    let read_only = rustix::io::fcntl_dupfd_cloexec(read_only, LISTENER + 1)?;

    let Containerd { address, namespace } = &request.containerd;
    let is_kept = |(name, _): &(OsString, _)| ENVIRONMENT.iter().any(|kept| name == kept);
    let parent_fd = listener.try_clone()?.into();
    let server = Command::new(format!("/proc/self/fd/{}", read_only.as_raw_fd()))
        .arg0(&program)
        .args(["-namespace", namespace, "-id", &request.id, "-address", address])
        .args(request.debug.then_some("-debug"))
        .env_clear()
        .envs(env::vars_os().filter(is_kept))
        .env(EVENTS_ADDRESS, &request.events_address)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .fd_mappings(vec![FdMapping { parent_fd, child_fd: LISTENER }])?
        .spawn()
        .context("cannot start the shim's server")?;
    // Short of memory, the kernel should pick a shim before containerd. It is only a preference.
    let _ = containerd_shim::cgroup::adjust_oom_score(server.id());
    Ok(Pid::from_child(&server))
}

fn other(error: anyhow::Error) -> containerd_shim::Error {
    containerd_shim::Error::Other(format!("{error:#}"))
}
