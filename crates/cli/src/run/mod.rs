//! `wasmlsm run`: every step from the command line to the guest's exit.
//!
//! The guest runs in a fork of this process, which is made while it has only one thread. This process
//! stays outside the sandbox, where it writes the audit log and resolves host names. Both run as the
//! user who started them.

mod code;
mod flags;
mod guest_paths;
mod review;
mod rules;
mod spin;
mod stores;
mod supervisor;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result};
pub use flags::Args;
use guest_paths::GuestPaths;
use spin::{ComponentCode, SpinRun};
use supervisor::Supervisor;
use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, EventReceiver, Recorder};
use wasmlsm_confine::files::Confinement;
use wasmlsm_guest::{GuestFds, Invocation, NetworkConfig, Sandbox, dns, signals};
use wasmlsm_policy::{Mode, NetAccess, Plan, RuleDestination, printable};

use crate::support::{directories, errors};

/// The directories that have the guest's compiled code.
enum Code<'a> {
    Module { directory: PathBuf, _guards: code::CodeGuards },
    Application(&'a SpinRun, ComponentCode),
}

/// Runs the guest, and returns its exit status.
pub fn run(args: &Args) -> Result<i32> {
    let (config, preopens) = (directories::user_config()?, args.preopens()?);
    let invocation = args.invocation(&preopens)?;
    let guest_paths = GuestPaths::new(&preopens, invocation.cwd.as_ref())?;
    let cannot_run = || format!("cannot run {}", printable(invocation.file()));
    let spin = SpinRun::find(&invocation).with_context(cannot_run)?;
    spin.as_ref()
        .map(|spin| spin.check_preopens(&preopens))
        .transpose()
        .with_context(cannot_run)?;
    let (plan, destination) = args.plan(&preopens, &guest_paths, spin.as_ref())?;
    let renamed = destination.map(|_| guest_paths.renamed_directories()).unwrap_or_default();
    let destination = destination.unwrap_or(RuleDestination::Flag);
    let application_files = spin.as_ref().map(SpinRun::files_directory);
    let resolve_rules =
        || rules::resolve(&plan, &preopens, &renamed, destination, application_files, &config);
    let (policy, identity) = (plan.policy(), args.identity());
    let mut resolved = resolve_rules()?;
    let runtime_config = args.runtime_config_file.as_deref();
    runtime_config.map(|file| stores::check_out_of_reach(file, &resolved.0.access)).transpose()?;
    let code = match &spin {
        Some(spin) => spin.compile(&config).map(|code| Code::Application(spin, code)),
        None => code::find_or_compile(invocation.file().as_ref(), &config)
            .map(|(directory, _guards)| Code::Module { directory, _guards }),
    };
    let code = code.with_context(cannot_run)?;

    let mut log = Writer::new(
        config.logs.clone(),
        identity.clone(),
        Event::start(policy, &resolved.0.watched),
    );
    if policy.records_allowed_operations() || args.review {
        log.create().with_context(|| {
            format!(
                "cannot write the audit log in {}; make room, or set XDG_STATE_HOME",
                config.logs.dir.display()
            )
        })?;
    }
    let (receiver, sender) = EventReceiver::open(policy.mode == Mode::Audit || args.review)?;
    receiver.shared_state().set_tracing(args.review);
    let network = NetAccess::of(policy);
    let (queries, resolver) = network.has_lookups().then(dns::socket_pair).transpose()?.unzip();
    let review =
        args.review.then(|| review::create(&config.reviews, &identity, &resolved.0)).transpose()?;
    let (requests, requester) = args.review.then(UnixStream::pair).transpose()?.unzip();
    let (store_requests, stores) = runtime_config.map(|_| dns::socket_pair()).transpose()?.unzip();

    let Some(supervisor) = Supervisor::fork()? else {
        let become_guest = || {
            if let Some(review) = &review {
                review::mount_layers(review)?;
            }
            // Landlock identifies a directory by its inode, and an overlay has inodes of its own.
            // `/proc/self` is another directory in this process, too.
            if review.is_some() || rules::can_reach_proc(&preopens) {
                resolved = resolve_rules()?;
            }
            let network = NetworkConfig::new(&network, &args.extra_tls_roots()?, true)
                .with_memory_limit_of(rustix::process::getpid());
            let fds = GuestFds {
                code_directory: (),
                events: sender,
                resolver,
                review: requester,
                stores,
            };
            confine_and_run(&plan, resolved, network, (&code, fds), &invocation)
        };
        let Err(error) = become_guest();
        errors::report(&error);
        wasmlsm_guest::exit(1)
    };
    drop((resolver, requester, stores));
    if let Some((file, socket)) = runtime_config.zip(store_requests) {
        let application = spin.as_ref().map(|spin| &spin.application);
        stores::serve(file, application, socket, policy, &args.extra_tls_roots()?)?;
    }
    queries
        .map(|socket| dns::serve(socket, network, |name| Ok(dns::addresses_of(name))))
        .transpose()?;
    let monitor = review
        .as_ref()
        .zip(requests)
        .map(|(review, requests)| review::monitor(review, &config.reviews, &supervisor, requests))
        .transpose()?;
    let (status, summary) =
        supervisor.wait(receiver, Recorder::new(log, policy.mode), args.review)?;
    if let Some(monitor) = monitor {
        monitor.finish();
    }

    if let Some(review) = &review {
        anstream::eprint!("{summary}");
        review::close_and_report(review, &config.reviews)?;
    }
    if policy.mode == Mode::Audit {
        let id = printable(&identity.task);
        anstream::eprintln!("wasmlsm: `wasmlsm learn {id}` writes the policy for this run");
    }
    Ok(status)
}

/// Runs in the guest's process. It enters the sandbox and runs the guest.
fn confine_and_run(
    plan: &Plan,
    (confinement, rulesets): (Confinement, Vec<OwnedFd>),
    network: NetworkConfig,
    (code, fds): (&Code<'_>, GuestFds<()>),
    invocation: &Invocation,
) -> Result<Infallible> {
    signals::exit_on_fatal_signals()?;
    wasmlsm_guest::pagemap::open()?;
    let sandbox = Sandbox {
        plan,
        confinement: &confinement,
        rulesets,
        newest_known_syscall: None,
        observed_calls: None,
    };
    // SAFETY: the code is in this user's own cache, and the gate keeps every guest out of that.
    let guest = unsafe {
        match code {
            Code::Module { directory, .. } => {
                let fds = fds.with_code(File::open(directory)?.into());
                sandbox.confine_guest(network, fds, invocation)
            }
            Code::Application(spin, code) => {
                let fds = fds.with_code(spin.open_code(code)?);
                sandbox.confine_application(network, fds, &spin.application, invocation)
            }
        }
    }?;
    // Without Landlock, the plan's first warning says so, which a user of `--no-landlock` knows.
    let plan_warnings = plan.warnings().into_iter().skip((!plan.has_landlock()).into());
    for warning in plan_warnings.chain(confinement.warnings) {
        eprintln!("wasmlsm: {warning}");
    }
    guest.run(invocation)
}
