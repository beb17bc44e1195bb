//! The server: the long-lived shim process that serves containerd's requests for one pod.
//!
//! It runs as root, with several threads. It never parses a module, which is the compiler's job. It
//! enters a container's namespace only in the short-lived thread of `runtime/loopback.rs`, and
//! leaves all other such work to workers. It may call every directory but [`crate::start`].
//!
//! `containerd_shim` runs the `delete` action through the same [`Shim`] trait, so that action also
//! passes through this file on its way to [`crate::delete`].

mod service;

use std::env;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use containerd_shim::api::DeleteResponse;
use containerd_shim::publisher::RemotePublisher;
use containerd_shim::{Config, ExitSignal, Flags, Shim, StartOpts, util};
use containerd_shimkit::zygote::Zygote;
use service::Service;

use crate::containerd::events::EventPublisher;
use crate::containerd::{Containerd, EVENTS_ADDRESS, RUNTIME};
use crate::delete;
use crate::sys::reaper;

/// The descriptor at which `containerd_shim` expects the server's listening socket.
pub const LISTENER_FD: RawFd = 3;

/// Runs the server, or the `delete` action if `flags` name it.
pub fn run(flags: &Flags) -> Result<()> {
    if flags.action.is_empty() {
        // The server is executed through `/proc/self/fd`, so its name would otherwise be a number.
        rustix::thread::set_name(c"containerd-shim")?;
        // SAFETY: the `start` action passes this descriptor, and this process never closes it.
        let listener = unsafe { BorrowedFd::borrow_raw(LISTENER_FD) };
        rustix::io::fcntl_setfd(listener, rustix::io::FdFlags::CLOEXEC)?;
        // The zygote is forked before any thread, signal handler or task exists, so that the
        // workers that are forked from it inherit none of those.
        Zygote::global().try_run(close_listener, ())?;
        wasmlsm_guest::heap::share_among_threads();
        rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
        reaper::start()?;
    }
    // The reaper of `containerd_shim` misses a process that is killed by a real-time signal.
    let config = Config { no_reaper: true, no_sub_reaper: true, ..Config::default() };
    containerd_shim::run::<Server>(RUNTIME, Some(config));
    Ok(())
}

fn close_listener((): ()) {
    // SAFETY: the zygote has inherited this descriptor, and nothing in it owns or uses it.
    drop(unsafe { OwnedFd::from_raw_fd(LISTENER_FD) });
}

struct Server {
    id: String,
    bundle: PathBuf,
    containerd: Containerd,
    events: EventPublisher,
    exit: Arc<ExitSignal>,
}

impl Shim for Server {
    type T = Service;

    fn new(_runtime: &str, flags: &Flags, _config: &mut Config) -> Self {
        let Flags { id, bundle, address, namespace, .. } = flags;
        Self {
            id: id.clone(),
            bundle: if bundle.is_empty() { ".".into() } else { bundle.into() },
            containerd: Containerd { address: address.clone(), namespace: namespace.clone() },
            events: EventPublisher::new(
                env::var(EVENTS_ADDRESS).unwrap_or_default(),
                namespace.clone(),
            ),
            exit: Arc::default(),
        }
    }

    fn start_shim(&mut self, _: StartOpts) -> containerd_shim::Result<String> {
        unreachable!("`start` bypasses `containerd_shim`, which knows only the old protocol")
    }

    fn delete_shim(&mut self) -> containerd_shim::Result<DeleteResponse> {
        let pid = delete::run(&self.id, &self.containerd.namespace, &self.bundle);
        Ok(DeleteResponse {
            pid: pid.map_err(shim_error)?,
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
        // The ttrpc server would wait for containerd to disconnect, and containerd waits for us.
        std::process::exit(0);
    }
}

fn shim_error(error: anyhow::Error) -> containerd_shim::Error {
    containerd_shim::Error::Other(format!("{error:#}"))
}
