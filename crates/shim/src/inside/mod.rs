//! What runs in the container: the parts of [`crate::lifecycle`]'s last two steps.

pub mod apparmor;
mod descriptors;
mod guest;
mod invocation;
mod listener;
pub mod privileges;
pub mod signals;
pub mod terminal;

use std::convert::Infallible;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
pub use guest::{Guest, Provisions};
pub use invocation::Invocation;
use oci_spec::runtime::Process;
use serde::{Deserialize, Serialize};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_policy::{LogMode, Plan};

use crate::channel::Channel;

/// The exit status of a process whose workload could not be started.
const NOT_STARTED: i32 = 128;
const LARGEST_PASSWD: u64 = 1 << 20;

/// What the shim sends. The Landlock rulesets come with it, and then what the payload needs.
#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub plan: Plan,
    pub confinement: Confinement,
    pub rulesets: usize,
    pub payload: Payload,
}

#[derive(Serialize, Deserialize)]
pub enum Payload {
    Wasm(Provisions),
    Native(Program),
}

/// A process that has restricted itself, and what it is to run.
pub struct Ready {
    pub workload: Workload,
    pub invocation: Invocation,
    pub warnings: Vec<String>,
}

pub enum Workload {
    Wasm(Guest),
    Native(Program),
}

/// Tells the shim this process's pid in the container, and hands over its terminal.
pub fn report_in(channel: &Channel, terminal: Option<OwnedFd>) -> Result<()> {
    let attached = Vec::from_iter(terminal.as_ref().map(AsFd::as_fd));
    channel.report(Ok(rustix::process::getpid().as_raw_pid()), &attached)
}

/// The user's home by the container's `/etc/passwd`. As under runc, a native program gets it.
pub fn home_of(process: &Process) -> String {
    let mut users = String::new();
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open("/etc/passwd");
    let _ = file.and_then(|file| file.take(LARGEST_PASSWD).read_to_string(&mut users));
    let uid = process.user().uid().to_string();
    let mut entries = users.lines().map(|line| line.split(':').collect::<Vec<_>>());
    entries
        .find(|fields| fields.len() > 5 && fields[2] == uid)
        .map_or("/", |fields| fields[5])
        .into()
}

pub fn enter(cwd: &Path) -> Result<()> {
    std::env::set_current_dir(cwd)
        .with_context(|| format!("cannot enter the working directory {}", cwd.display()))
}

pub fn warnings_for_stderr(plan: &Plan, confinement: Confinement) -> Vec<String> {
    if plan.policy().log == LogMode::Stderr { confinement.warnings } else { Vec::new() }
}

/// Replaces this process by `program`, which inherits stdin, stdout and stderr alone.
pub fn execute(program: &Program, invocation: &Invocation) -> Result<Infallible> {
    descriptors::close_on_exec()?;
    let (name, arguments) = invocation.arguments.split_first().context("there are no arguments")?;
    let variables = invocation.variables.iter().filter_map(|pair| pair.split_once('='));
    let error =
        Command::new(program.path()).arg0(name).args(arguments).env_clear().envs(variables).exec();
    Err(error).with_context(|| format!("cannot execute {}", program.path().display()))
}

/// Ends a process whose workload did not start, and tells the shim why.
pub fn finish(channel: &Channel, outcome: Result<Infallible>) -> ! {
    let Err(error) = outcome;
    let _ = channel.report::<()>(Err(&error), &[]);
    exit(NOT_STARTED)
}

/// Ends the process without running what the shim, of which it is a copy, has registered.
fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no precondition, and may be called from a signal handler.
    unsafe { libc::_exit(status) }
}
