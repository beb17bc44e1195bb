//! The `start` action. containerd runs it in a new bundle to learn the address of the task's server.
//!
//! It is a short-lived process that runs as root. It finds the running server of the task's pod or
//! spawns a new one, and then also forks the [`watchdog`]. It may call [`crate::oci`] and
//! [`crate::containerd`], and needs [`crate::server`] only for the number of a descriptor.

mod bootstrap;
mod watchdog;

use std::env;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use bootstrap::StartRequest;
use command_fds::{CommandFdExt, FdMapping};
use containerd_shim::{Flags, util};
use rustix::process::Pid;

use crate::containerd::{Containerd, EVENTS_ADDRESS, socket};
use crate::oci::bundle::Bundle;
use crate::server::LISTENER_FD;

/// The server keeps only these of containerd's environment variables, because each Wasm task runs
/// in a fork of the server and could read the others.
const ENVIRONMENT: [&str; 3] = ["PATH", "RUST_LOG", "XDG_RUNTIME_DIR"];

/// Reads containerd's request from stdin, and writes the server's address to stdout.
pub fn run(flags: &Flags) -> Result<()> {
    let mut stdin = Vec::new();
    io::stdin().read_to_end(&mut stdin).context("cannot read containerd's request")?;
    let request = StartRequest::parse(&stdin, flags, env::var(EVENTS_ADDRESS).unwrap_or_default())?;
    let address = find_or_spawn_server(&request)?;
    let mut stdout = io::stdout();
    stdout.write_all(&request.reply(address))?;
    Ok(stdout.flush()?)
}

/// Returns the address of the task's server. The containers of a pod share one.
fn find_or_spawn_server(request: &StartRequest) -> Result<String> {
    let group = Bundle::pod_of(Path::new(".")).unwrap_or_else(|| request.id.clone());
    let address = request.socket_address(&group);
    util::write_address(&address)?;
    if let Some(listener) = socket::bind_unless_served(&address, &request.id)? {
        let server = spawn_server(request, &listener).inspect_err(|_| socket::remove(&address))?;
        // A failure is ignored: without the watchdog, at worst a dead socket is left behind.
        let _ = watchdog::spawn(&listener, &address, server);
    }
    Ok(address)
}

fn spawn_server(request: &StartRequest, listener: &UnixListener) -> Result<Pid> {
    // A Wasm task runs in a fork of the server and can reach its executable through `/proc`. The
    // server is therefore executed from a read-only mount.
    let program = env::current_exe()?;
    let read_only = wasmlsm_confine::mount::detached_read_only(&program)?;
    let read_only = rustix::io::fcntl_dupfd_cloexec(read_only, LISTENER_FD + 1)?;

    // The OOM killer should pick a shim before containerd. The score is raised here and inherited,
    // because the server forks its zygote at once. It is only a preference, so a failure is ignored.
    let _ = containerd_shim::cgroup::adjust_oom_score(std::process::id());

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
        .fd_mappings(vec![FdMapping { parent_fd, child_fd: LISTENER_FD }])?
        .spawn()
        .context("cannot start the shim's server")?;
    Ok(Pid::from_child(&server))
}
