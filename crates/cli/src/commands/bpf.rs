//! `wasmlsm bpf`: shows, loads and unloads the node's pinned BPF programs.

use anyhow::{Result, anyhow};
use wasmlsm_confine::bpf::{self, Keep, PinnedVersion};

use crate::support::output;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Shows the pinned programs of every wasmlsm version, and how many tasks use each
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Loads all programs now and keeps them attached, so that no task has to wait for them
    Load,
    /// Detaches the programs, unless tasks are registered with them
    Unload,
}

pub fn run(command: &Command) -> Result<()> {
    anyhow::ensure!(
        rustix::process::geteuid().is_root(),
        "only root can see the BPF programs; run this as root"
    );
    match command {
        Command::Status { json: true } => {
            outln!("{:#}", serde_json::json!({ "versions": bpf::status()? }));
            return Ok(());
        }
        Command::Status { json: false } => {}
        Command::Load => match bpf::try_probe(Keep::Outcome)? {
            Ok(()) => bpf::load()?,
            Err(_) => bpf::cgroup::try_probe(Keep::Outcome)?.map_err(|reason| {
                anyhow!("neither the BPF LSM nor cgroup BPF is available: {reason}")
            })?,
        },
        Command::Unload => bpf::unload()?,
    }
    let versions = bpf::status()?;
    if versions.is_empty() {
        outln!("No program is loaded. The first task that needs them loads them.");
        return Ok(());
    }
    let row = |PinnedVersion { version, current, families, tasks, .. }| {
        [
            version,
            if current { "this" } else { "another" }.into(),
            families.join(","),
            tasks.to_string(),
        ]
    };
    let header = ["VERSION", "BUILD", "HOOKS", "TASKS"].map(String::from);
    output::print_table(&Vec::from_iter([header].into_iter().chain(versions.into_iter().map(row))));
    Ok(())
}
