//! `wasmlsm bpf`: shows, loads and unloads the node's pinned BPF LSM programs.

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
    /// Loads and pins all programs now, so that no task has to wait for them to load
    Load,
    /// Detaches the programs, unless tasks are registered with them
    Unload,
}

pub fn run(command: &Command) -> Result<()> {
    anyhow::ensure!(
        rustix::process::geteuid().is_root(),
        "only root can see the BPF LSM's programs; run this as root"
    );
    match command {
        Command::Status { json: true } => {
            outln!("{:#}", serde_json::json!({ "versions": bpf::status()? }));
            return Ok(());
        }
        Command::Status { json: false } => {}
        Command::Load => {
            bpf::try_probe(Keep::Outcome)?
                .map_err(|reason| anyhow!("the BPF LSM is not available: {reason}"))?;
            bpf::load()?;
        }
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
