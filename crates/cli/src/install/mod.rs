//! `wasmlsm install` and `wasmlsm uninstall`

mod change;
mod containerd;
mod docker;
mod k0s;
mod k3s;
mod k3s_settings;
mod microk8s;
mod root;
mod service;
mod stanza;
mod target;
mod tasks;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use change::{Change, Undo};
use root::Root;
use target::{Edit, Layout, Outcome, Target};
use wasmlsm_confine::landlock;
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_policy::Support;

use crate::doctor::SHIM;

const PROGRAMS: [&str; 2] = [SHIM, "wasmlsm"];
const PROGRAM_FOLDER: &str = "/usr/local/bin";
const RUNTIME: &str = "io.containerd.wasmlsm.v1";
/// What clients call the runtime once it is configured.
pub const HANDLER: &str = "wasmlsm";

#[derive(clap::Args)]
pub struct Args {
    /// What is to run wasmlsm. `containerd` is for ctr, nerdctl and Kubernetes
    #[arg(long)]
    target: Target,
    /// The data directory of k3s, RKE2 or k0s, if their service and configuration do not say
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The folder that stands for the node's `/`
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Restart the target's service if that is needed. An install that it does not take up is rolled back
    #[arg(long)]
    restart: bool,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

/// The containerd of a Kubernetes distribution on this node, which is not on the PATH.
pub fn bundled_containerd() -> Option<PathBuf> {
    let root = Root("/".into());
    let found =
        Target::DISTRIBUTIONS.iter().find_map(|target| target.locate(&root, None).ok()?.program);
    // Only root can read k3s's settings.
    let usual = PathBuf::from("/var/lib/rancher/k3s/data/current/bin/containerd");
    found.or_else(|| usual.exists().then_some(usual))
}

pub fn install(args: &Args) -> Result<()> {
    let (root, layout) = args.locate()?;
    check_kernel(&root)?;
    check_target(&root, &layout)?;
    let Edit { configuration, shim_copy, outcome } = layout.add(&root)?;
    // The programs go first, so that no configuration names a runtime that is not there.
    let mut changes = programs(&root, shim_copy)?;
    let is_reconfigured = configuration.iter().any(Change::is_needed);
    changes.extend(configuration);
    let made = args.carry_out(changes)?;
    if !args.dry_run {
        if let Err(error) = verify::configuration(&root, &layout, &outcome) {
            return Err(roll_back(made, error));
        }
        if args.restart {
            return restart(&root, &layout, &outcome, is_reconfigured, made);
        }
    }
    if is_reconfigured {
        print_restart_command(&layout);
    }
    Ok(())
}

pub fn uninstall(args: &Args) -> Result<()> {
    let (root, layout) = args.locate()?;
    let mut changes = layout.remove(&root)?;
    let is_reconfigured = changes.iter().any(Change::is_needed);
    let keeps_programs = has_other_target(&root, layout.target);

    let mut shims = tasks::running(&root)?;
    shims.retain(|shim| !keeps_programs || shim.belongs_to(&root, &layout));
    ensure!(
        shims.is_empty(),
        "these tasks still use the runtime, so delete them first: {}",
        Vec::from_iter(shims.iter().map(|shim| shim.name(&root))).join(", ")
    );

    if let Some((copy, symlink)) = k3s::shim_copy(&layout) {
        changes.extend([symlink, copy].map(|path| Change::removal(entry(&root, &path))));
    }
    if !keeps_programs {
        changes.extend(PROGRAMS.map(|name| Change::removal(root.at(PROGRAM_FOLDER).join(name))));
    }
    args.carry_out(changes)?;
    if is_reconfigured && args.restart && !args.dry_run {
        return layout.service(&root)?.restart(&root);
    }
    if is_reconfigured {
        print_restart_command(&layout);
    }
    Ok(())
}

impl Args {
    fn locate(&self) -> Result<(Root, Layout)> {
        ensure!(self.root.is_dir(), "{} is not a folder", self.root.display());
        let data_dir = self.data_dir.as_deref();
        ensure!(data_dir.is_none_or(Path::is_absolute), "`--data-dir` must be an absolute path");
        let root = Root(self.root.clone());
        let layout = self.target.locate(&root, data_dir)?;
        Ok((root, layout))
    }

    /// Makes all of the changes that are needed, or none.
    fn carry_out(&self, mut changes: Vec<Change>) -> Result<Vec<Undo>> {
        changes.retain(Change::is_needed);
        if changes.is_empty() {
            outln!("Nothing to change.");
        }
        let mut made = Vec::new();
        for change in changes {
            if self.dry_run {
                change.describe();
                continue;
            }
            match change.make() {
                Ok(undo) => made.push(undo),
                Err(error) => return Err(roll_back(made, error)),
            }
        }
        Ok(made)
    }
}

fn programs(root: &Root, shim_copy: Option<(PathBuf, PathBuf)>) -> Result<Vec<Change>> {
    let here = std::env::current_exe()?;
    let program = |destination: &Path| {
        let source = here.with_file_name(destination.file_name().unwrap_or_default());
        let bytes = fs::read(&source).with_context(|| {
            format!("cannot read {}; keep both programs in one folder", source.display())
        })?;
        Ok(Change::program(entry(root, destination), bytes))
    };
    let changes = PROGRAMS.iter().map(|name| program(&Path::new(PROGRAM_FOLDER).join(name)));
    let mut changes = changes.collect::<Result<Vec<_>>>()?;
    if let Some((copy, symlink)) = shim_copy {
        changes.extend([program(&copy)?, Change::symlink(entry(root, &symlink), copy)]);
    }
    Ok(changes)
}

/// Where the node's `path` is, without following a symlink at its end.
fn entry(root: &Root, path: &Path) -> PathBuf {
    root.at(path.with_file_name("")).join(path.file_name().unwrap_or_default())
}

/// Restarts the target if it lacks the configuration, and rolls back if that does not help.
fn restart(
    root: &Root,
    layout: &Layout,
    outcome: &Outcome,
    is_reconfigured: bool,
    made: Vec<Undo>,
) -> Result<()> {
    let has_cri = !matches!(outcome, Outcome::WithoutCri);
    if !is_reconfigured && (!has_cri || verify::is_running_with_runtime(root, layout)) {
        return Ok(());
    }
    let service = match layout.service(root) {
        Ok(service) => service,
        Err(error) => return Err(roll_back(made, error)),
    };
    let verified = || if has_cri { verify::restarted(root, layout) } else { Ok(()) };
    let Err(error) = service.restart(root).and_then(|()| verified()) else { return Ok(()) };
    let error = roll_back(made, error);
    if is_reconfigured && let Err(again) = service.restart(root) {
        bail!("{error:#}. It did not restart with its old configuration either: {again:#}");
    }
    Err(error)
}

/// Takes back what was `made`, and returns `error` with a word on that.
fn roll_back(made: Vec<Undo>, error: anyhow::Error) -> anyhow::Error {
    if made.is_empty() {
        return error;
    }
    // It stops at a failure, so that a configuration which stays keeps its programs.
    match made.into_iter().rev().try_for_each(Undo::make) {
        Ok(()) => anyhow!("{error:#}. The changes were rolled back"),
        Err(failure) => anyhow!("{error:#}. Rolling back failed too: {failure:#}"),
    }
}

fn print_restart_command(layout: &Layout) {
    outln!("For the configuration to take effect: {}", layout.restart_command());
}

fn has_other_target(root: &Root, target: Target) -> bool {
    let others = [Target::Containerd, Target::Docker].into_iter().chain(Target::DISTRIBUTIONS);
    others.filter(|other| *other != target).any(|other| {
        match other.locate(root, None).and_then(|layout| layout.remove(root)) {
            Ok(changes) => changes.iter().any(Change::is_needed),
            Err(error) => {
                anstream::eprintln!(
                    "warning: the programs are kept, since another target may use them: {error:#}"
                );
                true
            }
        }
    })
}

/// Refuses to configure a plain containerd on a node whose only one belongs to a distribution.
fn check_target(root: &Root, layout: &Layout) -> Result<()> {
    if layout.target == Target::Containerd
        && layout.program.is_none()
        && change::is_absent(&root.at(&layout.config))
        && let Some(found) = target::distributions(root)?.first()
    {
        let name = found.target.name();
        bail!(
            "this node's containerd is {name}'s, which does not read {}; use `--target {name}`",
            layout.config.display()
        );
    }
    Ok(())
}

fn check_kernel(root: &Root) -> Result<()> {
    let Err(why) = (Support { landlock: landlock::abi(), bpf: Ok(()) }).usable_landlock() else {
        return Ok(());
    };
    let config =
        node::load(Some(&root.at(node::CONFIG)), &PolicyFolder(root.at(PolicyFolder::default().0)));
    let is_optional = match config {
        Ok(config) => config.landlock_is_optional,
        Err(_) if change::is_absent(&root.at(node::CONFIG)) => false,
        Err(errors) => return Err(errors.into()),
    };
    ensure!(is_optional, "no task could run here: {why}");
    Ok(())
}
