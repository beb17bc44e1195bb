//! `wasmlsm install` and `wasmlsm uninstall`: copy the binaries to a node, and add the runtime to
//! the configuration of containerd, Docker or a Kubernetes distribution.
//!
//! Both commands first compute a list of file changes and then apply it. If a change fails, or
//! containerd does not load the installed configuration, the changes are rolled back.

mod change;
mod config_block;
mod layout;
mod root;
mod running_shims;
mod systemd;
mod targets;
mod verify;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use change::{Change, Undo};
use layout::{ExpectedConfig, InstallPlan, Layout, Target};
use root::Root;
use targets::k3s;
use wasmlsm_confine::landlock;
use wasmlsm_confine::node::{self, PolicyDirectory};
use wasmlsm_policy::KernelSupport;

use crate::support::runtime_names::SHIM;

const BINARIES: [&str; 2] = [SHIM, "wasmlsm"];
const BIN_DIRECTORY: &str = "/usr/local/bin";

#[derive(clap::Args)]
pub struct Args {
    /// The container engine or Kubernetes distribution to configure. Use `containerd` for ctr,
    /// nerdctl and plain Kubernetes
    #[arg(long)]
    target: Target,
    /// The data directory of k3s, RKE2 or k0s, if it cannot be found from their service and
    /// configuration
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Treat this directory as the node's `/`
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Restart the target's service if needed. The install is rolled back if the restarted service
    /// lacks the runtime
    #[arg(long)]
    restart: bool,
    /// Print what would change, without changing anything
    #[arg(long)]
    dry_run: bool,
}

/// Finds the containerd binary that a Kubernetes distribution bundles, which is not on the PATH.
pub fn bundled_containerd() -> Option<PathBuf> {
    let root = Root("/".into());
    let found =
        Target::DISTRIBUTIONS.iter().find_map(|target| target.locate(&root, None).ok()?.program);
    // Only root can read k3s's settings, so fall back to its default location.
    let default_path = PathBuf::from("/var/lib/rancher/k3s/data/current/bin/containerd");
    found.or_else(|| default_path.exists().then_some(default_path))
}

pub fn install(args: &Args) -> Result<()> {
    let (root, layout) = args.locate()?;
    check_kernel(&root)?;
    check_target(&root, &layout)?;
    let InstallPlan { configuration, shim_copy, expected_config } = layout.plan_install(&root)?;
    // The binaries are written first, so that no configuration ever names a missing runtime.
    let mut changes = binary_changes(&root, shim_copy)?;
    let is_reconfigured = configuration.iter().any(Change::is_needed);
    changes.extend(configuration);
    let undo_steps = args.apply_changes(changes)?;
    if !args.dry_run {
        if let Err(error) = verify::check_config(&root, &layout, &expected_config) {
            return Err(roll_back(undo_steps, error));
        }
        if args.restart {
            return restart(&root, &layout, &expected_config, is_reconfigured, undo_steps);
        }
    }
    if is_reconfigured {
        print_restart_command(&layout);
    }
    Ok(())
}

pub fn uninstall(args: &Args) -> Result<()> {
    let (root, layout) = args.locate()?;
    let mut changes = layout.plan_uninstall(&root)?;
    let is_reconfigured = changes.iter().any(Change::is_needed);
    let keep_binaries = has_other_target(&root, layout.target);

    let mut shims = running_shims::list(&root)?;
    shims.retain(|shim| !keep_binaries || shim.belongs_to(&root, &layout));
    ensure!(
        shims.is_empty(),
        "these tasks still use the runtime, so delete them first: {}",
        Vec::from_iter(shims.iter().map(|shim| shim.name(&root))).join(", ")
    );

    if let Some((copy, symlink)) = k3s::shim_copy(&layout) {
        changes.extend([symlink, copy].map(|path| Change::removal(resolve_parent(&root, &path))));
    }
    if !keep_binaries {
        changes
            .extend(BINARIES.map(|name| Change::removal(root.resolve(BIN_DIRECTORY).join(name))));
    }
    args.apply_changes(changes)?;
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
        ensure!(self.root.is_dir(), "{} is not a directory", self.root.display());
        let data_dir = self.data_dir.as_deref();
        ensure!(data_dir.is_none_or(Path::is_absolute), "`--data-dir` must be an absolute path");
        let root = Root(self.root.clone());
        let layout = self.target.locate(&root, data_dir)?;
        Ok((root, layout))
    }

    /// Applies all changes that are needed, or none if one fails. Returns the steps that undo them.
    fn apply_changes(&self, mut changes: Vec<Change>) -> Result<Vec<Undo>> {
        changes.retain(Change::is_needed);
        if changes.is_empty() {
            outln!("Nothing to change.");
        }
        let mut undo_steps = Vec::new();
        for change in changes {
            if self.dry_run {
                change.describe();
                continue;
            }
            match change.apply() {
                Ok(undo) => undo_steps.push(undo),
                Err(error) => return Err(roll_back(undo_steps, error)),
            }
        }
        Ok(undo_steps)
    }
}

/// Returns the changes that copy the binaries from the directory of this executable to the node.
fn binary_changes(root: &Root, shim_copy: Option<(PathBuf, PathBuf)>) -> Result<Vec<Change>> {
    let executable = std::env::current_exe()?;
    let program = |destination: &Path| {
        let source = executable.with_file_name(destination.file_name().unwrap_or_default());
        let bytes = fs::read(&source).with_context(|| {
            format!("cannot read {}; keep both programs in one directory", source.display())
        })?;
        Ok(Change::program(resolve_parent(root, destination), bytes))
    };
    let changes = BINARIES.iter().map(|name| program(&Path::new(BIN_DIRECTORY).join(name)));
    let mut changes = changes.collect::<Result<Vec<_>>>()?;
    if let Some((copy, symlink)) = shim_copy {
        changes.extend([program(&copy)?, Change::symlink(resolve_parent(root, &symlink), copy)]);
    }
    Ok(changes)
}

/// Resolves the node's `path` within `root`, without following a symlink in its last component.
fn resolve_parent(root: &Root, path: &Path) -> PathBuf {
    root.resolve(path.with_file_name("")).join(path.file_name().unwrap_or_default())
}

/// Restarts the target if its configuration changed or the running daemon lacks the runtime. Rolls
/// the changes back if the restart fails or the runtime is still missing.
fn restart(
    root: &Root,
    layout: &Layout,
    expected_config: &ExpectedConfig,
    is_reconfigured: bool,
    undo_steps: Vec<Undo>,
) -> Result<()> {
    let has_cri = !matches!(expected_config, ExpectedConfig::WithoutCri);
    if !is_reconfigured && (!has_cri || verify::is_running_with_runtime(root, layout)) {
        return Ok(());
    }
    let service = match layout.service(root) {
        Ok(service) => service,
        Err(error) => return Err(roll_back(undo_steps, error)),
    };
    let verified = || if has_cri { verify::check_after_restart(root, layout) } else { Ok(()) };
    let Err(error) = service.restart(root).and_then(|()| verified()) else { return Ok(()) };
    let error = roll_back(undo_steps, error);
    if is_reconfigured && let Err(second_error) = service.restart(root) {
        bail!("{error:#}. It did not restart with its old configuration either: {second_error:#}");
    }
    Err(error)
}

/// Undoes the applied changes in reverse order, and adds the outcome of that to `error`.
fn roll_back(undo_steps: Vec<Undo>, error: anyhow::Error) -> anyhow::Error {
    if undo_steps.is_empty() {
        return error;
    }
    // Stop at the first failure, so that a configuration that cannot be restored keeps its
    // binaries.
    match undo_steps.into_iter().rev().try_for_each(Undo::apply) {
        Ok(()) => anyhow!("{error:#}. The changes were rolled back"),
        Err(failure) => anyhow!("{error:#}. Rolling back failed too: {failure:#}"),
    }
}

fn print_restart_command(layout: &Layout) {
    outln!("For the configuration to take effect: {}", layout.restart_command());
}

/// Returns whether a target other than `target` may still be configured with the runtime.
fn has_other_target(root: &Root, target: Target) -> bool {
    let others = [Target::Containerd, Target::Docker].into_iter().chain(Target::DISTRIBUTIONS);
    others.filter(|other| *other != target).any(|other| {
        match other.locate(root, None).and_then(|layout| layout.plan_uninstall(root)) {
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

/// Refuses to configure a standalone containerd if the node only has a distribution's containerd.
fn check_target(root: &Root, layout: &Layout) -> Result<()> {
    if layout.target == Target::Containerd
        && layout.program.is_none()
        && change::is_absent(&root.resolve(&layout.config))
        && let Some(found) = targets::distributions(root)?.first()
    {
        let name = found.target.name();
        bail!(
            "this node's containerd is {name}'s, which does not read {}; use `--target {name}`",
            layout.config.display()
        );
    }
    Ok(())
}

/// Refuses to install on a kernel without usable Landlock, unless the node makes Landlock optional.
fn check_kernel(root: &Root) -> Result<()> {
    let Err(reason) = (KernelSupport { landlock: landlock::abi(), bpf: Ok(()) }).usable_landlock()
    else {
        return Ok(());
    };
    let config = node::load(
        Some(&root.resolve(node::CONFIG)),
        &PolicyDirectory(root.resolve(PolicyDirectory::default().0)),
    );
    let is_optional = match config {
        Ok(config) => config.landlock_is_optional,
        Err(_) if change::is_absent(&root.resolve(node::CONFIG)) => false,
        Err(errors) => return Err(errors.into()),
    };
    ensure!(is_optional, "no task could run here: {reason}");
    Ok(())
}
