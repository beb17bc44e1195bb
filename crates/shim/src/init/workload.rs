//! Confines this process and runs its workload: steps 4 and 6 of `task/lifecycle.rs`.

use std::convert::Infallible;
use std::path::Path;

use anyhow::{Context, Result};
use oci_spec::runtime::Process;
use wasmlsm_audit::{Event, EventSender};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_guest::{Confined, Guest, GuestFds, Invocation, NOT_STARTED, Sandbox, exit, signals};
use wasmlsm_policy::{LogMode, Plan};

use super::{capabilities, native, terminal};
use crate::oci::bundle::Bundle;
use crate::oci::{process, seccomp};
use crate::protocol::{Hello, PassedFd, ProcessEnd, SandboxConfig, WasmCode, WasmConfig, Workload};

/// A process that has entered its sandbox, and whose workload has not started yet.
pub struct ConfinedProcess {
    workload: ConfinedWorkload,
    invocation: Invocation,
    warnings: Vec<String>,
}

enum ConfinedWorkload {
    Wasm(Box<Confined<Guest>>),
    Native(Confined<Program>),
}

/// Step 4: asks the server for this process's sandbox, enters it, and tells the server so.
pub fn confine_self(
    server: &ProcessEnd,
    bundle: &Bundle,
    spec: &Process,
) -> Result<ConfinedProcess> {
    signals::exit_on_fatal_signals()?;
    let mut invocation = process::invocation(spec)?;
    let hello = Hello {
        pid_in_container: rustix::process::getpid().as_raw_pid(),
        terminal: terminal::open_if_asked(spec)?.map(PassedFd),
    };
    let SandboxConfig { plan, confinement, rulesets, observed_calls, workload } =
        server.request_config(hello)?;

    // Our mounts exist only now. A directory that was entered earlier could lie beneath one of them.
    enter_working_directory(spec.cwd())?;
    capabilities::drop_initial_capability(spec)?;

    let profile = bundle.linux()?.seccomp().as_ref();
    let sandbox = Sandbox {
        plan: &plan,
        confinement: &confinement,
        rulesets: rulesets.into_iter().map(|ruleset| ruleset.0).collect(),
        newest_known_syscall: profile.and_then(seccomp::newest_known_syscall),
        observed_calls,
    };
    let mut workload = match workload {
        Workload::Native(program) => ConfinedWorkload::Native(sandbox.confine_native(|| {
            invocation.default_to("HOME", &native::home_directory(spec));
            program
        })?),
        Workload::Wasm(config) => {
            let WasmConfig { network, code, event_pipe, shared_state, resolver, stores } = config;
            let fds = GuestFds {
                code_directory: (),
                events: EventSender { pipe: event_pipe.0, board: shared_state.0 },
                resolver: resolver.map(|resolver| resolver.0),
                review: None,
                stores: stores.map(|stores| stores.0),
            };
            // SAFETY: the server has sent read-only mounts of entries of the node's cache, and has
            // refused every rule that would let a task write to that cache.
            let guest = unsafe {
                match code {
                    WasmCode::Module(entry) => {
                        sandbox.confine_guest(network, fds.with_code(entry.0), &invocation)
                    }
                    WasmCode::Application(application, entries) => {
                        let fds = fds.with_code(entries.into_iter().map(|it| it.0).collect());
                        sandbox.confine_application(network, fds, &application, &invocation)
                    }
                }
            }?;
            ConfinedWorkload::Wasm(Box::new(guest))
        }
    };
    server.send_confined(match &mut workload {
        ConfinedWorkload::Native(program) => program.take_listener(),
        ConfinedWorkload::Wasm(guest) => guest.take_listener(),
    })?;
    Ok(ConfinedProcess { workload, invocation, warnings: warnings_for_stderr(&plan, confinement) })
}

impl ConfinedProcess {
    /// Step 6: runs the workload. Nothing of it has run before, not even a Wasm start function.
    pub fn run(self) -> Result<Infallible> {
        for warning in self.warnings {
            eprintln!("wasmlsm: {warning}");
        }
        match self.workload {
            ConfinedWorkload::Native(program) => native::execute(&program, &self.invocation),
            ConfinedWorkload::Wasm(guest) => guest.run(&self.invocation),
        }
    }
}

/// Ends a process whose workload could not be started, and tells the server why.
pub fn exit_with_error(server: &ProcessEnd, outcome: Result<Infallible>) -> ! {
    let Err(error) = outcome;
    server.send_failure(&error);
    exit(NOT_STARTED)
}

fn enter_working_directory(cwd: &Path) -> Result<()> {
    // A magic link in `/proc` can lead out of the container's root. `getcwd` fails for such a
    // directory, because it has no path.
    std::env::set_current_dir(cwd)
        .and_then(|()| std::env::current_dir().map(drop))
        .with_context(|| format!("cannot enter the working directory {}", cwd.display()))
}

fn warnings_for_stderr(plan: &Plan, confinement: Confinement) -> Vec<String> {
    let Confinement { mut warnings, watched, .. } = confinement;
    warnings.extend(Event::start(plan.policy(), &watched).start_messages());
    if plan.policy().log == LogMode::Stderr { warnings } else { Vec::new() }
}
