//! An exec'd process, from its fork inside the container's namespaces to its workload.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use libcontainer::config::PersonalityDomain;
use libcontainer::syscall::syscall::create_syscall;
use libcontainer::{capabilities, seccomp};
use oci_spec::runtime::{LinuxPersonalityDomain, LinuxSeccomp, Process};
use rustix::fs::Mode;
use rustix::process::{Gid, Uid};

use super::{apparmor, workload};
use crate::oci::bundle::Bundle;
use crate::oci::process::{DEFAULT_UMASK, initial_capabilities};
use crate::oci::seccomp::for_libcontainer;
use crate::protocol::ProcessEnd;

/// Drops root's privileges, enters the sandbox, and runs the workload when the server says so.
/// `proc` is the node's `/proc`.
pub fn run(
    server: &ProcessEnd,
    bundle: &Bundle,
    process: &Process,
    stdio: [OwnedFd; 3],
    proc: File,
) -> ! {
    let run_workload = || {
        apply_spec(bundle, process, stdio, proc)?;
        let confined = workload::confine_self(server, bundle, process)?;
        server.wait_for_start()?;
        confined.run()
    };
    workload::exit_with_error(server, run_workload())
}

/// Applies the spec's user, capabilities and security profiles, in the order in which libcontainer
/// applies them to init.
fn apply_spec(bundle: &Bundle, process: &Process, stdio: [OwnedFd; 3], proc: File) -> Result<()> {
    rustix::process::setsid()?;
    let [stdin, stdout, stderr] = stdio;
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    if let Some(profile) = process.apparmor_profile() {
        apparmor::enter(proc.as_fd(), profile)?;
    }
    drop(proc);

    let domain = bundle.linux()?.personality().as_ref().map(|personality| personality.domain());
    if domain == Some(LinuxPersonalityDomain::PerLinux32) {
        create_syscall()
            .personality(PersonalityDomain::Linux32)
            .context("cannot set the personality")?;
    }

    let user = process.user();
    rustix::process::umask(Mode::from_raw_mode(user.umask().unwrap_or(DEFAULT_UMASK)));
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
    let kept = initial_capabilities(process);
    capabilities::drop_privileges(&kept, &*syscall).context("cannot drop capabilities")?;
    rustix::thread::set_no_new_privs(true)?;
    bundle.linux()?.seccomp().as_ref().map_or(Ok(()), apply_seccomp_profile)
}

fn apply_seccomp_profile(profile: &LinuxSeccomp) -> Result<()> {
    anyhow::ensure!(
        !seccomp::is_notify(profile),
        "exec is not possible under a seccomp profile with a listener"
    );
    seccomp::initialize_seccomp(&for_libcontainer(profile)?)
        .map(drop)
        .context("cannot apply the seccomp profile")
}
