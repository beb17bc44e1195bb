//! Reports the denials of the node's pods where operators look for them.
//!
//! ```text
//!                         ┌─► Metrics ─────► GET /metrics
//! audit logs ─► Follower ─┼─► JsonLines ───► stdout
//!                         └─► EventFilter ─► Events on the pod
//! ```
//!
//! Each output limits what one pod can put into it. A record's text comes from the guest, so it
//! reaches no metric, and is escaped in the other two outputs.

mod events;
mod follower;
mod json_lines;
mod metrics;
mod metrics_server;
mod positions;
#[cfg(test)]
mod tests;
mod throttle;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use events::EventFilter;
use follower::Follower;
use json_lines::JsonLines;
use metrics::Metrics;
use tokio::net::TcpListener;
use wasmlsm_policy::node::Config;

use crate::query::{self, NodeFiles};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The agent's flags for reporting denials and answering queries.
#[derive(Debug, clap::Args)]
pub struct Options {
    /// Serve /metrics and /readyz on this address, such as 127.0.0.1:9464
    #[arg(long, value_name = "ADDRESS")]
    metrics: Option<String>,
    /// Keep a container's metrics for this long after it has ended
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    metrics_retention: humantime::Duration,
    /// The directory of the audit logs, which is `dir` under `[logs]` in the node's configuration
    #[arg(long, value_name = "DIR", default_value_os_t = Config::default().logs.dir)]
    logs: PathBuf,
    /// The directory in which the shim describes its running tasks
    #[arg(long, value_name = "DIR", default_value = wasmlsm_audit::TRACE_DIRECTORY)]
    tasks: PathBuf,
}

/// Reports denials and answers the queries for `node`, until that fails. `state` is the directory
/// in which to remember what has been reported, and `is_ready` decides the answer of `/readyz`.
pub async fn run(
    client: kube::Client,
    node: String,
    state: PathBuf,
    is_ready: Arc<AtomicBool>,
    options: Options,
) -> Result<()> {
    let Options { metrics: address, metrics_retention, logs, tasks } = options;
    let follower = Follower::open(&logs, &state.join("log-positions"))?;
    let metrics = Arc::new(Metrics::new(metrics_retention.into()));
    if let Some(address) = address {
        let listener = TcpListener::bind(&address).await.with_context(|| {
            format!("cannot serve metrics on `{address}`; give `--metrics` a free IP:PORT")
        })?;
        tokio::spawn(metrics_server::serve(listener, metrics.clone(), is_ready));
    }
    let (events, queue) = EventFilter::new(&node);
    // Reading logs and writing to stdout both block, so they have a thread of their own.
    std::thread::spawn(move || follow(follower, &metrics, events));
    tokio::select! {
        () = events::publish(client.clone(), queue) => bail!("the thread that reads the audit logs has ended"),
        () = query::serve(client, &node, NodeFiles { logs, tasks }) => bail!("the watch for queries has ended"),
    }
}

fn follow(mut follower: Follower, metrics: &Metrics, mut events: EventFilter) -> ! {
    let mut lines = JsonLines::new(std::io::stdout());
    loop {
        let now = Instant::now();
        let has_more = follower.poll(|start, records| {
            metrics.count(&start.identity, records, now);
            for record in records {
                lines.report(record, now);
                events.report(start, &record.event, now);
            }
        });
        metrics.remove_expired(now);
        lines.summarize(now);
        events.summarize(now);
        if !has_more {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
