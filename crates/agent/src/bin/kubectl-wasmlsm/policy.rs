//! `kubectl wasmlsm policy`: prints the rules that a pod's containers got when they started. They
//! come from the node, so a policy that has been edited since then is shown as it was.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;
use wasmlsm_agent::query::Question;
use wasmlsm_policy::origins::Entry;
use wasmlsm_policy::printable;

use crate::ask::ask;
use crate::connection::{Cluster, plain};

/// A longer rule does not widen the column for the others.
const MAX_COLUMN_WIDTH: usize = 60;

#[derive(clap::Args)]
pub struct Args {
    /// The pod, as NAME or pod/NAME
    pod: String,
    /// Print only this container's rules. The default is every running container
    #[arg(long, short, value_name = "NAME")]
    container: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub async fn run(cluster: &Cluster, args: &Args) -> Result<String> {
    let (kind, name) = args.pod.split_once('/').unwrap_or(("pod", &args.pod));
    ensure!(
        matches!(&*kind.to_lowercase(), "po" | "pod" | "pods"),
        "`{}` is not a pod; give NAME or pod/NAME",
        args.pod
    );
    let pod = cluster.api::<Pod>().get(name).await.map_err(plain)?;
    let node = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
    let node = node.with_context(|| format!("{name} is on no node yet; see `kubectl describe`"))?;
    let mut tasks = running_tasks(&pod);
    ensure!(!tasks.is_empty(), "{name} has no running container; see `kubectl describe`");
    if let Some(wanted) = &args.container {
        let running = Vec::from_iter(tasks.keys().copied()).join(", ");
        tasks.retain(|container, _| container == wanted);
        ensure!(!tasks.is_empty(), "{name} has no running container `{wanted}`; it has {running}");
    }

    let (mut policies, owner) = (BTreeMap::new(), pod.owner_ref(&()));
    for (container, task) in tasks {
        let question = Question::Policy { task: task.into() };
        policies.insert(container, ask::<Entry>(cluster, owner.as_ref(), node, &question).await?);
    }
    match args.json {
        true => Ok(printable(&serde_json::to_string(&policies)?) + "\n"),
        false => Ok(table(&policies)),
    }
}

/// The id in containerd of each running container, by the container's name.
fn running_tasks(pod: &Pod) -> BTreeMap<&str, &str> {
    let lists = pod.status.iter().flat_map(|status| {
        let ephemeral = &status.ephemeral_container_statuses;
        [&status.init_container_statuses, &status.container_statuses, ephemeral]
    });
    let tasks = lists.flatten().flatten().filter_map(|status| {
        status.state.as_ref()?.running.as_ref()?;
        Some((&*status.name, status.container_id.as_ref()?.split_once("://")?.1))
    });
    tasks.collect()
}

fn table(policies: &BTreeMap<&str, Vec<Entry>>) -> String {
    let mut rows = vec![["CONTAINER", "KEY", "VALUE", "FROM"].map(String::from)];
    for (container, entries) in policies {
        let row =
            |entry: &Entry| [*container, &entry.key, &entry.value, &entry.origin].map(printable);
        rows.extend(entries.iter().map(row));
    }
    let [first, second, third] = [0, 1, 2].map(|column| {
        let widths = rows.iter().map(|row| row[column].chars().count());
        widths.filter(|width| *width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
    });
    let line = |[container, key, value, origin]: &[String; 4]| {
        format!("{container:first$}   {key:second$}   {value:third$}   {origin}\n")
    };
    rows.iter().map(line).collect()
}
