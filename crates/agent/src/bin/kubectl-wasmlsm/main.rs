//! `kubectl wasmlsm`: a kubectl plugin that shows and learns the policies of pods, with no access to
//! their nodes. It is a program of its own so that `wasmlsm` links no Kubernetes client.

mod ask;
mod connection;
mod crds;
mod learn;
mod policy;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use wasmlsm_policy::printable;

/// Shows and learns the wasmlsm policies of pods
#[derive(Parser)]
#[command(name = "kubectl-wasmlsm", bin_name = "kubectl wasmlsm", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: connection::Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Print the rules with which a running pod's containers started, and where each came from
    Policy(policy::Args),
    /// Print a SandboxPolicy that allows what a Deployment's pods did in audit mode, on all nodes
    Learn(learn::Args),
    /// Create or update the CustomResourceDefinitions of this release
    ApplyCrds,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Cli::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            format!("error: {error:#}").lines().for_each(|line| eprintln!("{}", printable(line)));
            ExitCode::FAILURE
        }
    }
}

/// Prints a command's output only once all of it is known, so that a failure leaves nothing in a
/// pipe to `kubectl apply`.
async fn run(Cli { command, connection }: Cli) -> Result<()> {
    let cluster = connection.connect().await?;
    let output = match command {
        Command::Policy(args) => policy::run(&cluster, &args).await?,
        Command::Learn(args) => learn::run(&cluster, &args).await?,
        Command::ApplyCrds => crds::apply(&cluster).await?,
    };
    match io::stdout().write_all(output.as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}
