//! Makes a further process in a running container, with all that the spec gave its init.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use containerd_shimkit::zygote::WireFd;
use libcontainer::config::PersonalityDomain;
use libcontainer::syscall::syscall::create_syscall;
use libcontainer::{capabilities, seccomp};
use oci_spec::runtime::{LinuxPersonalityDomain, LinuxSeccomp, Process};
use rustix::fs::Mode;
use rustix::process::{Gid, Uid};
use rustix::thread::ThreadNameSpaceType as Kind;
use serde::{Deserialize, Serialize};

use crate::bundle::{Bundle, as_json};
use crate::channel::Channel;
use crate::container::{self, Ends};
use crate::worker::Job;
use crate::{inside, lifecycle, spec_fixups};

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

/// Starts `process` in the namespaces of `init`. The shim then moves it to the task's cgroups.
#[derive(Serialize, Deserialize)]
pub struct Join {
    pub bundle: Bundle,
    #[serde(with = "as_json")]
    pub process: Process,
    pub init: (i32, WireFd<OwnedFd>),
    pub ends: Ends,
}

impl Job for Join {
    type Output = ();

    fn perform(self) -> Result<()> {
        let Self { bundle, mut process, init: (pid, pidfd), ends } = self;
        inherit(&mut process, bundle.process()?);
        container::look_no_user_up()?;
        inside::privileges::leave_groups_and_keyring()?;
        // So that the container's processes cannot look into this one.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::NotDumpable)?;
        // Both need the node's privileges.
        if let Some(score) = process.oom_score_adj() {
            fs::write("/proc/self/oom_score_adj", score.to_string())
                .context("cannot set the OOM score")?;
        }
        for limit in process.rlimits().iter().flatten() {
            create_syscall()
                .set_rlimit(limit)
                .with_context(|| format!("cannot set {}", limit.typ()))?;
        }

        let apart = namespaces_apart_from(pid).context("cannot read the container's namespaces")?;
        let proc = File::open("/proc")?;
        rustix::thread::move_into_thread_name_spaces(pidfd.as_fd(), apart)
            .context("cannot enter the container")?;

        // SAFETY: a worker has one thread, so the child may do all that its parent could.
        match unsafe { libc::fork() } {
            -1 => Err(io::Error::last_os_error()).context("cannot make a process"),
            0 => {
                let channel = Channel::from(ends.channel.into_inner());
                let stdio = ends.stdio.map(WireFd::into_inner);
                let confined = become_tenant(&bundle, &process, stdio, proc)
                    .and_then(|()| lifecycle::confine_self(&channel, &bundle, &process));
                let outcome = confined.and_then(|confined| {
                    channel.report(Ok(()), &[])?;
                    channel.receive::<()>()?.context("the shim has called it off")?;
                    lifecycle::run(confined)
                });
                inside::finish(&channel, outcome)
            }
            _ => Ok(()),
        }
    }
}

/// The kinds of namespace that this process does not share with `pid`.
fn namespaces_apart_from(pid: i32) -> io::Result<Kind> {
    let mut apart = Kind::empty();
    for (name, kind) in NAMESPACES {
        let current = match fs::metadata(format!("/proc/self/ns/{name}")) {
            // The kernel was built without this kind.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            current => current?,
        };
        apart.set(kind, current.ino() != fs::metadata(format!("/proc/{pid}/ns/{name}"))?.ino());
    }
    Ok(apart)
}

/// What the request leaves out is as for init.
fn inherit(process: &mut Process, init: &Process) {
    process.set_capabilities(process.capabilities().clone().or(init.capabilities().clone()));
    process.set_rlimits(process.rlimits().clone().or(init.rlimits().clone()));
    process.set_apparmor_profile(
        process.apparmor_profile().clone().or(init.apparmor_profile().clone()),
    );
    process.set_oom_score_adj(process.oom_score_adj().or(init.oom_score_adj()));
}

/// What libcontainer does for init, in its order.
fn become_tenant(
    bundle: &Bundle,
    process: &Process,
    stdio: [OwnedFd; 3],
    proc: File,
) -> Result<()> {
    rustix::process::setsid()?;
    let [stdin, stdout, stderr] = stdio;
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    if let Some(profile) = process.apparmor_profile() {
        inside::apparmor::enter(proc.as_fd(), profile)?;
    }
    drop(proc);

    let domain = bundle.linux()?.personality().as_ref().map(|personality| personality.domain());
    if domain == Some(LinuxPersonalityDomain::PerLinux32) {
        create_syscall()
            .personality(PersonalityDomain::Linux32)
            .context("cannot set the personality")?;
    }

    let user = process.user();
    rustix::process::umask(Mode::from_raw_mode(
        user.umask().unwrap_or(spec_fixups::process::DEFAULT_UMASK),
    ));
    let groups: Vec<_> =
        user.additional_gids().iter().flatten().map(|gid| Gid::from_raw(*gid)).collect();
    rustix::thread::set_thread_groups(&groups).context("cannot set the groups")?;
    rustix::thread::set_keep_capabilities(true)?;
    let (uid, gid) = (Uid::from_raw(user.uid()), Gid::from_raw(user.gid()));
    rustix::thread::set_thread_res_gid(gid, gid, gid).context("cannot set the group")?;
    rustix::thread::set_thread_res_uid(uid, uid, uid).context("cannot set the user")?;
    rustix::thread::set_keep_capabilities(false)?;

    let syscall = create_syscall();
    capabilities::reset_effective(&*syscall)?;
    let kept = spec_fixups::process::initial_capabilities(process);
    capabilities::drop_privileges(&kept, &*syscall).context("cannot drop capabilities")?;
    rustix::thread::set_no_new_privs(true)?;
    bundle.linux()?.seccomp().as_ref().map_or(Ok(()), filter)
}

fn filter(profile: &LinuxSeccomp) -> Result<()> {
    anyhow::ensure!(
        !seccomp::is_notify(profile),
        "exec is not possible under a seccomp profile with a listener"
    );
    seccomp::initialize_seccomp(&spec_fixups::seccomp::for_libcontainer(profile)?)
        .map(drop)
        .context("cannot apply the seccomp profile")
}
