//! The callbacks through which libcontainer runs our code in the container's init process.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::rc::Rc;

use anyhow::Context;
use libcontainer::container::ContainerStatus;
use libcontainer::workload::{
    Executor, ExecutorError, ExecutorSetEnvsError, ExecutorValidationError,
};
use oci_spec::runtime::Spec;

use super::apparmor;
use super::workload::{self, ConfinedProcess};
use crate::oci::bundle::Bundle;
use crate::oci::{hooks, seccomp};
use crate::protocol::ProcessEnd;
use crate::sys::log_capture;

/// libcontainer calls `validate` during Create and `exec` after Start, on clones of this value.
#[derive(Clone)]
pub struct InitExecutor(Rc<Init>);

struct Init {
    bundle: Bundle,
    server: ProcessEnd,
    /// `validate` stores the confined process here, and `exec` cannot run anything without it.
    confined: RefCell<Option<ConfinedProcess>>,
}

impl InitExecutor {
    pub fn new(bundle: Bundle, server: ProcessEnd) -> Self {
        Self(Rc::new(Init { bundle, server, confined: RefCell::default() }))
    }
}

impl Executor for InitExecutor {
    fn validate(&self, _spec: &Spec) -> Result<(), ExecutorValidationError> {
        let Init { bundle, server, confined } = &*self.0;
        log_capture::stop();
        let outcome = bundle.process().and_then(|process| {
            if let Some(profile) = process.apparmor_profile() {
                apparmor::enter(File::open("/proc")?.as_fd(), profile)?;
            }
            // A hook would be forked from this process.
            let profile = bundle.linux()?.seccomp().as_ref();
            if !bundle.has_start_hooks() && profile.is_none_or(seccomp::only_fails_calls) {
                wasmlsm_guest::pagemap::open()?;
            }
            confined.replace(Some(workload::confine_self(server, bundle, process)?));
            Ok(())
        });
        outcome.map_err(|error| {
            server.send_failure(&error);
            ExecutorValidationError::ArgValidationError(error.to_string())
        })
    }

    /// Does nothing. The spec's variables are meant for the workload, and in this process's own
    /// environment they could change the behaviour of the Wasm runtime.
    fn setup_envs(&self, _variables: HashMap<String, String>) -> Result<(), ExecutorSetEnvsError> {
        Ok(())
    }

    fn exec(&self, _spec: &Spec) -> Result<(), ExecutorError> {
        let Init { bundle, server, confined } = &*self.0;
        let pid = Some(rustix::process::getpid().as_raw_pid());
        let start_hooks = bundle.hooks().start_container().clone().unwrap_or_default();
        let confined = hooks::run(bundle, start_hooks, ContainerStatus::Created, pid)
            .context("a startContainer hook failed")
            .and_then(|()| confined.take().context("the task has not been confined"));
        workload::exit_with_error(server, confined.and_then(ConfinedProcess::run))
    }
}
