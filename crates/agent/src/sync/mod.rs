//! Keeps the node's copy of the cluster's resources current, and reports their errors in their status.
//!
//! Policies go straight from their watch to their files, and are not kept in memory. Namespaces,
//! constraints and pods depend on each other, and meet in `namespaces`. Everything here runs on one
//! thread, so the parts share their state through `RefCell`s that are never borrowed across an `await`.

mod condition;
mod model;
mod namespaces;
mod policies;
mod status;
mod store;
mod watch;

use anyhow::{Context, Result};
use namespaces::Namespaces;
pub use namespaces::Options;
use status::StatusWriter;
pub use store::Store;
use wasmlsm_policy::cluster::Kind;

/// Runs until the process ends. The only error is that `config` is unusable, because every failure
/// of the API server or of the disk is logged and retried.
pub async fn run(mut config: kube::Config, store: Store, options: Options) -> Result<()> {
    config.read_timeout = Some(watch::READ_TIMEOUT);
    let client =
        kube::Client::try_from(config).context("cannot use the API server's credentials")?;
    let status = StatusWriter::new(client.clone());
    let namespaces = Namespaces::new(client.clone(), &store, &status, options);
    let policies = |kind| {
        let namespaces = &namespaces;
        policies::follow(client.clone(), kind, &store, &status, move || {
            namespaces.policies_are_current(kind)
        })
    };
    tokio::join!(
        policies(Kind::SandboxPolicy),
        policies(Kind::ClusterSandboxPolicy),
        namespaces.run(),
        status.run(),
        store.retry_failed(),
    );
    Ok(())
}
