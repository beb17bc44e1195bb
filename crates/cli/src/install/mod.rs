//! `wasmlsm install` and `wasmlsm uninstall`

mod change;
mod containerd;
mod docker;
mod k3s;
mod stanza;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use change::Change;
use clap::ValueEnum;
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
    /// The folder that stands for the node's `/`
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Say what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Target {
    Containerd,
    K3s,
    Docker,
}

/// The node's `/`.
struct Root(PathBuf);

impl Root {
    /// Where the node's `path` leads. Its links are followed as the node would, never out of the root.
    fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        let inside = |path: &Path| self.0.join(path.strip_prefix("/").unwrap_or(path));
        let resolved = wasmlsm_policy::path::resolve(Path::new("/"), path.as_ref(), |step| {
            Ok(inside(step).read_link().ok())
        });
        // For a loop of links, using the path gives the error.
        inside(resolved.as_deref().unwrap_or(path.as_ref()))
    }
}

impl Target {
    fn add(self, root: &Root) -> Result<Vec<Change>> {
        match self {
            Self::Containerd => containerd::add(root),
            Self::K3s => k3s::add(root),
            Self::Docker => docker::add(root),
        }
    }

    fn remove(self, root: &Root) -> Result<Vec<Change>> {
        match self {
            Self::Containerd => containerd::remove(root),
            Self::K3s => k3s::remove(root),
            Self::Docker => docker::remove(root),
        }
    }

    fn restart(self) -> &'static str {
        match self {
            Self::Containerd => "systemctl restart containerd",
            Self::K3s => "systemctl restart k3s (on an agent, k3s-agent)",
            Self::Docker => "systemctl reload docker",
        }
    }
}

pub fn install(args: &Args) -> Result<()> {
    let root = args.root()?;
    check_kernel(&root)?;
    let here = std::env::current_exe()?;
    let program = |name| {
        let source = here.with_file_name(name);
        let bytes = fs::read(&source).with_context(|| {
            format!("cannot read {}; keep both programs in one folder", source.display())
        })?;
        Ok(Change::program(root.at(PROGRAM_FOLDER).join(name), bytes))
    };
    // The programs go first, so that no configuration names a runtime that is not there.
    args.carry_out(
        PROGRAMS.into_iter().map(program).collect::<Result<_>>()?,
        args.target.add(&root)?,
        true,
    )
}

pub fn uninstall(args: &Args) -> Result<()> {
    let root = args.root()?;
    let configuration = args.target.remove(&root)?;
    let still_uses = |other: &Target| match other.remove(&root) {
        Ok(changes) => changes.iter().any(Change::is_needed),
        Err(error) => {
            anstream::eprintln!(
                "warning: the programs are kept, since another target may use them: {error:#}"
            );
            true
        }
    };
    let is_in_use =
        Target::value_variants().iter().filter(|other| **other != args.target).any(still_uses);
    let programs = PROGRAMS
        .iter()
        .filter(|_| !is_in_use)
        .map(|name| Change::removal(root.at(PROGRAM_FOLDER).join(name)));
    args.carry_out(programs.collect(), configuration, false)
}

impl Args {
    fn root(&self) -> Result<Root> {
        ensure!(self.root.is_dir(), "{} is not a folder", self.root.display());
        Ok(Root(self.root.clone()))
    }

    fn carry_out(
        &self,
        programs: Vec<Change>,
        configuration: Vec<Change>,
        programs_first: bool,
    ) -> Result<()> {
        let needs_restart = configuration.iter().any(Change::is_needed);
        let in_order =
            if programs_first { [programs, configuration] } else { [configuration, programs] };
        let changes: Vec<_> = in_order.into_iter().flatten().filter(Change::is_needed).collect();
        if changes.is_empty() {
            outln!("Nothing to change.");
        }
        for change in changes {
            change.make(self.dry_run)?;
        }
        if needs_restart {
            outln!("For the configuration to take effect: {}", self.target.restart());
        }
        Ok(())
    }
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
