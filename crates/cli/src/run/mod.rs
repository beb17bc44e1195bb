//! `wasmlsm run`: the whole order, from the flags to the guest's exit.
//!
//! This process stays outside the sandbox, to write the log and look names up. The guest runs in a
//! copy of it, made while it has one thread.

mod flags;
mod review;
mod supervisor;

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::Seek;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use flags::Args;
use supervisor::Supervisor;
use tempfile::TempDir;
use wasmlsm_audit::log::Writer;
use wasmlsm_audit::{Event, Inbox, Recorder};
use wasmlsm_confine::files::{self, Confinement, Layout, Tree};
use wasmlsm_confine::{capabilities, landlock, seccomp};
use wasmlsm_engine::cache::{self, Cache, Digest, HeldEntry};
use wasmlsm_guest::{Guest, Invocation, Lines, Provisions, names, signals};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Mode, NetAccess, Plan, Preopen, printable};

use crate::support::{compilation, directories, errors};

/// Returns the guest's exit status.
pub fn run(args: &Args) -> Result<i32> {
    let (config, preopens) = (directories::user_config()?, args.preopens()?);
    let (plan, invocation) = (args.plan(&preopens)?, args.invocation(&preopens)?);
    let (policy, identity) = (plan.policy(), args.identity());
    let mut confined = confine(&plan, &preopens, &config)?;
    let found = entry(invocation.file().as_ref(), &config);
    let (entry, _guards) =
        found.with_context(|| format!("cannot run {}", printable(invocation.file())))?;

    let mut log = Writer::new(
        config.logs.clone(),
        identity.clone(),
        Event::start(policy, &confined.0.watched),
    );
    if policy.records_what_is_allowed() || args.review {
        log.create().with_context(|| {
            format!(
                "cannot write the audit log in {}; make room, or set XDG_STATE_HOME",
                config.logs.dir.display()
            )
        })?;
    }
    let (inbox, outlet) = Inbox::open(policy.mode == Mode::Audit || args.review)?;
    inbox.board().set_tracing(args.review);
    let network = NetAccess::of(policy);
    let (questions, resolver) = network.has_lookups().then(names::line).transpose()?.unzip();
    let review =
        args.review.then(|| review::create(&config.reviews, &identity, &confined.0)).transpose()?;
    let (requests, requester) = args.review.then(UnixStream::pair).transpose()?.unzip();

    let Some(supervisor) = Supervisor::fork()? else {
        let mut become_guest = || {
            if let Some(review) = &review {
                review::mount_layers(review)?;
                // Landlock knows a folder by its inode, and the overlay's is another.
                confined = confine(&plan, &preopens, &config)?;
            }
            Ok((
                Provisions::new(&network, &args.extra_tls_roots()?, true),
                File::open(&entry)?.into(),
            ))
        };
        let outcome = become_guest().and_then(|(provisions, entry)| {
            guest(
                &plan,
                confined,
                provisions,
                Lines { entry, outlet, resolver, taint_ruleset: None },
                requester,
                &invocation,
            )
        });
        let Err(error) = outcome;
        errors::report(&error);
        wasmlsm_guest::exit(1)
    };
    drop((resolver, requester));
    questions
        .map(|line| names::serve(line, network, |name| Ok(names::addresses_of(name))))
        .transpose()?;
    let watch = review
        .as_ref()
        .zip(requests)
        .map(|(review, requests)| review::monitor(review, &config.reviews, &supervisor, requests))
        .transpose()?;
    let (status, summary) = supervisor.wait(inbox, Recorder::new(log, policy.mode), args.review)?;
    if let Some(watch) = watch {
        watch.finish();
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

/// Resolves the rules among this process's files, and builds the Landlock rulesets.
fn confine(
    plan: &Plan,
    preopens: &[Preopen],
    config: &Config,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let init_pid = rustix::process::getpid().as_raw_pid();
    let layout = Layout { cwd: std::env::current_dir()?, init_pid, ..Layout::default() };
    let tree =
        Tree::of_own_namespace(File::open("/proc").context("cannot open /proc")?.into(), layout)?;
    let (mut confinement, rulesets) = files::confine_in_place(&tree, plan, preopens.into())?;
    let own = [
        (&config.cache, "code cache"),
        (&config.logs.dir, "audit logs"),
        (&config.reviews.dir, "held reviews"),
    ];
    for (folder, what) in own {
        let resolved =
            |above: &Path| Some(above.canonicalize().ok()?.join(folder.strip_prefix(above).ok()?));
        let folder: PathBuf =
            folder.ancestors().find_map(resolved).unwrap_or_default().iter().collect();
        if confinement.access.changes_within(&folder) {
            confinement.warnings.push(format!("a write rule covers the {what} in {}; only the gate keeps the guest out, not the kernel", folder.display()));
        }
        confinement.access.wall_off(&folder, &format!("the protection of the {what}"));
    }
    Ok((confinement, rulesets))
}

/// What keeps the code in place for as long as the guest may need it.
type CodeGuards = (Option<HeldEntry>, Option<TempDir>);

/// The cache entry for `module`. Where the cache cannot take it, it is in a temporary folder.
fn entry(module: &Path, config: &Config) -> Result<(PathBuf, CodeGuards)> {
    let mut file = compilation::open_module(module)?;
    let elsewhere = |code: &[u8], why: &anyhow::Error| {
        anstream::eprintln!("wasmlsm: the code is kept for this run alone: {why:#}");
        let folder = TempDir::with_prefix("wasmlsm-")?;
        fs::write(folder.path().join(cache::CODE), code)?;
        Ok((folder.path().into(), (None, Some(folder))))
    };
    let held = |entry: HeldEntry| Ok((entry.path(), (Some(entry), None)));
    let cache = match Cache::prepare(&config.cache).and_then(|()| Cache::open(&config.cache)) {
        Ok(cache) => cache.within(config.cache_size),
        Err(why) => {
            return elsewhere(&compilation::compile(&compilation::read_module(file)?)?, &why);
        }
    };
    // A pipe can be read only once.
    if file.metadata()?.is_file() {
        if let Some(entry) = cache.hold(&Digest::of(&file)?) {
            return held(entry);
        }
        file.rewind()?;
    }
    let bytes = compilation::read_module(file)?;
    cache.hold_or(&Digest::of(&*bytes)?, || compilation::compile(&bytes), held, elsewhere)
}

/// In the new process.
fn guest(
    plan: &Plan,
    (confinement, mut rulesets): (Confinement, Vec<OwnedFd>),
    provisions: Provisions,
    lines: Lines,
    review: Option<UnixStream>,
    invocation: &Invocation,
) -> Result<Infallible> {
    signals::exit_on_any()?;
    capabilities::limit(plan)?;
    let lines =
        Lines { taint_ruleset: rulesets.pop_if(|_| confinement.has_taint_ruleset), ..lines };
    // SAFETY: the entry is of this user's own cache, which the gate keeps each guest out of.
    let mut guest = unsafe { Guest::map(plan, &confinement, provisions, lines, invocation) }?;
    if let Some(socket) = review {
        guest.reserve_from(socket);
    }
    std::env::set_current_dir("/")?;
    rulesets.iter().try_for_each(|ruleset| landlock::restrict(ruleset.as_fd()))?;
    seccomp::install(plan, confinement.guard_truncation)?;
    let of_plan = plan.warnings().into_iter().skip((!plan.has_landlock()).into());
    of_plan.chain(confinement.warnings).for_each(|warning| eprintln!("wasmlsm: {warning}"));
    guest.close_all_else_and_run(invocation)
}
