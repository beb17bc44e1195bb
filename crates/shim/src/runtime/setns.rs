//! Forks a new process into the namespaces of a running container, for exec.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use libcontainer::syscall::syscall::create_syscall;
use oci_spec::runtime::Process;
use rustix::thread::ThreadNameSpaceType as Kind;
use serde::{Deserialize, Serialize};

use super::fork::{self, ChildFds};
use crate::init::exec_process;
use crate::oci::bundle::Bundle;
use crate::oci::process::inherit;
use crate::sys::json::as_json;
use crate::worker::Job;

const NAMESPACES: [(&str, Kind); 8] = [
    ("user", Kind::USER),
    ("mnt", Kind::MOUNT),
    ("pid", Kind::PROCESS_ID),
    ("net", Kind::NETWORK),
    ("ipc", Kind::INTER_PROCESS_COMMUNICATION),
    ("uts", Kind::HOST_NAME_AND_NIS_DOMAIN_NAME),
    ("cgroup", Kind::CONTROL_GROUP),
    ("time", Kind::TIME),
];

/// The job that forks `process` into the namespaces of the container's init. The server moves the
/// new process to the task's cgroups afterwards.
#[derive(Serialize, Deserialize)]
pub struct JoinContainer {
    pub bundle: Bundle,
    #[serde(with = "as_json")]
    pub process: Process,
    pub init_pid: i32,
    pub init_pidfd: WireFd<OwnedFd>,
    pub fds: ChildFds,
}

impl Job for JoinContainer {
    type Output = ();

    fn execute(self) -> Result<()> {
        let Self { bundle, mut process, init_pid, init_pidfd, fds } = self;
        inherit(&mut process, bundle.process()?);
        fork::prepare_to_fork()?;
        // This keeps the container's processes from inspecting this one through `/proc` or ptrace.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        // The OOM score and the rlimits can be set only before entering a user namespace.
        if let Some(score) = process.oom_score_adj() {
            fs::write("/proc/self/oom_score_adj", score.to_string())
                .context("cannot set the OOM score")?;
        }
        for limit in process.rlimits().iter().flatten() {
            create_syscall()
                .set_rlimit(limit)
                .with_context(|| format!("cannot set {}", limit.typ()))?;
        }

        let namespaces =
            unshared_namespaces(init_pid).context("cannot read the container's namespaces")?;
        let proc = File::open("/proc")?;
        rustix::thread::move_into_thread_name_spaces(init_pidfd.as_fd(), namespaces)
            .context("cannot enter the container")?;

        // SAFETY: a worker has one thread, so no lock can be held in the child.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()).context("cannot make a process"),
            0 => {
                let (server, stdio) = (fds.channel.into_inner(), fds.stdio.map(WireFd::into_inner));
                exec_process::run(&server.into(), &bundle, &process, stdio, proc)
            }
            _ => Ok(()),
        }
    }
}

/// Returns the kinds of namespace that this process does not share with `pid`.
fn unshared_namespaces(pid: i32) -> io::Result<Kind> {
    let mut unshared = Kind::empty();
    for (name, kind) in NAMESPACES {
        let current = match fs::metadata(format!("/proc/self/ns/{name}")) {
            // The kernel was built without this kind of namespace.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            current => current?,
        };
        unshared.set(kind, current.ino() != fs::metadata(format!("/proc/{pid}/ns/{name}"))?.ino());
    }
    Ok(unshared)
}
