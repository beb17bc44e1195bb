//! libcontainer: it builds the container, and calls us in its init before and after Start.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{c_char, c_int};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result, anyhow, ensure};
use containerd_shimkit::zygote::WireFd;
use libcontainer::container::builder::ContainerBuilder;
use libcontainer::container::{Container, ContainerStatus};
use libcontainer::notify_socket::NOTIFY_FILE;
use libcontainer::syscall::syscall::SyscallType;
use libcontainer::workload::{
    Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError,
};
use oci_spec::runtime::Spec;
use serde::{Deserialize, Serialize};

use crate::bundle::Bundle;
use crate::channel::Channel;
use crate::inside::{self, Ready};
use crate::worker::Job;
use crate::{complaints, hooks, lifecycle, spec_fixups, userns};

/// What a new process starts with.
#[derive(Serialize, Deserialize)]
pub struct Ends {
    pub channel: WireFd<OwnedFd>,
    pub stdio: [WireFd<OwnedFd>; 3],
}

/// Builds the container. It ends only when init has been confined, or has given up.
#[derive(Serialize, Deserialize)]
pub struct Build(pub Bundle, pub Ends);

impl Job for Build {
    type Output = ();
    const DIES_WITH_SERVER: bool = true;

    fn perform(self) -> Result<()> {
        let Self(bundle, Ends { channel, stdio }) = self;
        let [stdin, stdout, stderr] = stdio.map(WireFd::into_inner);
        enter_bundle(&bundle)?;
        look_no_user_up()?;
        inside::privileges::leave_groups_and_keyring()?;
        let (limits, _namespaces) = bundle.rewrite_spec(|spec| {
            spec_fixups::apply(spec, &bundle)?;
            let limits = bundle.cgroup.rewrite_resources(&mut spec["linux"]["resources"])?;
            Ok((limits, userns::prepare(spec, &bundle)?))
        })?;
        let builder = ContainerBuilder::new(bundle.id.clone(), SyscallType::Linux)
            .with_root_path(Bundle::own_folder(&bundle.path).join("state"))?
            .with_pid_file(Some(bundle.pid_file()))?
            .with_stdin(stdin)
            .with_stdout(stdout)
            .with_stderr(stderr);
        let (path, cgroup) = (bundle.path.clone(), bundle.cgroup.clone());
        let init =
            Init { bundle, channel: channel.into_inner().into(), confined: RefCell::default() };
        let builder = builder
            .with_executor(Callbacks(Rc::new(init)))
            .as_init(path)
            .with_systemd(cgroup.is_systemd());
        cgroup.join_other_hierarchies()?;
        complaints::quoted(|| builder.build().map(drop).map_err(|error| causes(&error)))
            .context("cannot build the container")?;
        cgroup.finish_limits(&limits)
    }
}

/// Lets init go on, and runs the `poststart` hooks.
#[derive(Serialize, Deserialize)]
pub struct Start(pub Bundle);

impl Start {
    fn state(&self) -> PathBuf {
        Bundle::own_folder(&self.0.path).join("state").join(&self.0.id)
    }

    /// With no hook to wait for it takes no worker: init goes on once somebody has connected.
    pub fn dispatch(self) -> Result<()> {
        if self.0.hooks().poststart().iter().flatten().next().is_some() {
            let bundle = self.0.clone();
            return self.run_before_teardown(&bundle);
        }
        // The whole path may be too long for a socket.
        let connect = |state: File| {
            UnixStream::connect(format!("/proc/self/fd/{}/{NOTIFY_FILE}", state.as_raw_fd()))
        };
        File::open(self.state()).and_then(connect).map(drop).context("cannot start the container")
    }
}

impl Job for Start {
    type Output = ();
    const DIES_WITH_SERVER: bool = true;

    fn perform(self) -> Result<()> {
        enter_bundle(&self.0)?;
        let start = || Container::load(self.state())?.start().map_err(|error| causes(&error));
        complaints::quoted(start).context("cannot start the container")
    }
}

/// A worker starts in the bundle of its pod's first task, which may have been removed since, and
/// libcontainer fails without a working directory.
fn enter_bundle(bundle: &Bundle) -> Result<()> {
    std::env::set_current_dir(&bundle.path).context("cannot enter the bundle")
}

/// libcontainer's errors, of which some repeat their cause and some leave it out.
fn causes(error: &libcontainer::error::LibcontainerError) -> anyhow::Error {
    let mut text = error.to_string();
    let mut cause = std::error::Error::source(error);
    while let Some(next) = cause {
        if !text.contains(&next.to_string()) {
            text += &format!(": {next}");
        }
        cause = next.source();
    }
    anyhow!(text)
}

/// libcontainer looks the user up in the container, before any confinement. There, `nsswitch.conf`
/// could have glibc load a library of the image, and `passwd` could be a FIFO.
pub fn look_no_user_up() -> Result<()> {
    unsafe extern "C" {
        fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
    }
    // SAFETY: both are C strings that live for ever, and a worker has no other thread.
    let result = unsafe { __nss_configure_lookup(c"passwd".as_ptr(), c"dns".as_ptr()) };
    ensure!(result == 0, "cannot configure the lookup of users");
    // That service knows no users. Before glibc 2.34 it is itself a library: this loads the node's.
    libcontainer::utils::get_user_home(0);
    Ok(())
}

struct Init {
    bundle: Bundle,
    channel: Channel,
    confined: RefCell<Option<Ready>>,
}

#[derive(Clone)]
struct Callbacks(Rc<Init>);

impl Executor for Callbacks {
    fn validate(&self, _spec: &Spec) -> Result<(), ExecutorValidationError> {
        let Init { bundle, channel, confined } = &*self.0;
        complaints::stop();
        let outcome = bundle.process().and_then(|process| {
            if let Some(profile) = process.apparmor_profile() {
                inside::apparmor::enter(File::open("/proc")?.as_fd(), profile)?;
            }
            lifecycle::confine_self(channel, bundle, process)
        });
        let _ = channel.report(outcome.as_ref().map(drop), &[]);
        let failed =
            |error: anyhow::Error| ExecutorValidationError::ArgValidationError(error.to_string());
        confined.replace(Some(outcome.map_err(failed)?));
        Ok(())
    }

    /// The guest's variables are the guest's: in our own environment they would steer the runtime.
    fn setup_envs(&self, _variables: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        Ok(())
    }

    fn exec(&self, _spec: &Spec) -> Result<(), ExecutorError> {
        let Init { bundle, channel, confined } = &*self.0;
        let pid = Some(rustix::process::getpid().as_raw_pid());
        let start_hooks = bundle.hooks().start_container().clone().unwrap_or_default();
        let confined = hooks::run(bundle, start_hooks, ContainerStatus::Created, pid)
            .context("a startContainer hook failed")
            .and_then(|()| confined.take().context("the task has not been confined"));
        inside::finish(channel, confined.and_then(lifecycle::run))
    }
}
