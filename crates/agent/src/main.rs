//! `wasmlsm-agent`: runs on each node of a Kubernetes cluster. It keeps the cluster's policies and
//! constraints in files that the shim reads, and reports the denials of the node's pods.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use anyhow::{Context, Result};
use clap::Parser;
use wasmlsm_agent::{reporting, sync};
use wasmlsm_policy::cluster::state;

/// Brings a cluster's sandbox policies and constraints to one node, and reports its pods' denials.
///
/// It reaches the API server through KUBECONFIG, or else as its pod's service account.
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The name of this node in Kubernetes
    #[arg(long, value_name = "NAME")]
    node: String,
    /// The directory in which the shim looks for the cluster's resources
    #[arg(long, value_name = "DIR", default_value = state::DIRECTORY)]
    state_dir: PathBuf,
    /// Let a new pod start only after its namespace has been checked against the API server. New
    /// pods then wait while the agent is down, instead of starting under the last known constraints
    #[arg(long)]
    confirm_pods: bool,
    #[command(flatten)]
    reporting: reporting::Options,
}

#[tokio::main(worker_threads = 2)]
async fn main() -> Result<()> {
    let Args { node, state_dir, confirm_pods, reporting } = Args::parse();
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
    let store = sync::Store::open(&state_dir)?;
    let config = kube::Config::infer().await.context(
        "cannot find the API server; set KUBECONFIG, or run the agent in a pod with a service account",
    )?;
    let (client, synced) = (config.clone().try_into()?, Arc::new(AtomicBool::new(false)));
    let reports =
        tokio::spawn(reporting::run(client, node.clone(), state_dir, synced.clone(), reporting));
    tokio::select! {
        result = sync::run(config, store, sync::Options { node, confirm_pods, synced }) => result,
        result = reports => result?,
    }
}
