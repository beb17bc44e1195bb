//! What runs in the container: the parts of [`crate::lifecycle`]'s last two steps.

pub mod apparmor;
pub mod privileges;
pub mod terminal;

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use oci_spec::runtime::Process;
use serde::{Deserialize, Serialize};
use wasmlsm_audit::{Event, Outlet};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_guest::{Guest, Invocation, Lines, NOT_STARTED, Provisions, descriptors, exit};
use wasmlsm_policy::{LogMode, Plan};

use crate::channel::Channel;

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
    /// With it come its code, the two ends of its outlet and, if it may look names up, that line.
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
    Wasm(Box<Guest>),
    Native(Program),
}

pub fn invocation(process: &Process) -> Result<Invocation> {
    let environment = process.env().as_deref().unwrap_or_default();
    Invocation::new(process.args().clone().unwrap_or_default(), environment, process.cwd())
}

/// Sorts the descriptors that come with [`Payload::Wasm`].
pub fn lines(
    mut received: impl Iterator<Item = OwnedFd>,
    taint_ruleset: Option<OwnedFd>,
) -> Result<Lines> {
    let mut next = || received.next().context("no code has come");
    let (entry, outlet) = (next()?, Outlet { pipe: next()?, board: next()? });
    Ok(Lines { entry, outlet, resolver: received.next(), taint_ruleset })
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
    // A link in `/proc` can lead out of the container's root, and a directory there has no path.
    std::env::set_current_dir(cwd)
        .and_then(|()| std::env::current_dir().map(drop))
        .with_context(|| format!("cannot enter the working directory {}", cwd.display()))
}

pub fn warnings_for_stderr(plan: &Plan, confinement: Confinement) -> Vec<String> {
    let Confinement { mut warnings, watched, .. } = confinement;
    warnings.extend(Event::start(plan.policy(), &watched).announcements());
    if plan.policy().log == LogMode::Stderr { warnings } else { Vec::new() }
}

/// Replaces this process by `program`, which inherits stdin, stdout and stderr alone.
pub fn execute(program: &Program, invocation: &Invocation) -> Result<Infallible> {
    descriptors::close_on_exec()?;
    // `std::process::Command` would sort the variables, and runc keeps their order.
    let c_strings = |texts: &[String]| {
        texts.iter().map(|text| CString::new(&**text)).collect::<Result<Vec<_>, _>>()
    };
    let (arguments, variables) =
        (c_strings(&invocation.arguments)?, c_strings(&invocation.variables)?);
    // SAFETY: this sets no handler. It undoes what Rust's runtime did, which the program would inherit.
    unsafe { signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
    SigSet::empty().thread_set_mask()?;
    let path = CString::new(program.path().as_os_str().as_bytes())?;
    let Err(errno) = nix::unistd::execve(&path, &arguments, &variables);
    let error = std::io::Error::from(errno);
    Err(error).with_context(|| format!("cannot execute {}", program.path().display()))
}

/// Ends a process whose workload did not start, and tells the shim why.
pub fn finish(channel: &Channel, outcome: Result<Infallible>) -> ! {
    let Err(error) = outcome;
    let _ = channel.report::<()>(Err(&error), &[]);
    exit(NOT_STARTED)
}
