//! `kubectl wasmlsm learn`: collects from every node what a Deployment's pods did in audit mode, and
//! prints the `SandboxPolicy` that allows it.
//!
//! Missing records would give a policy that breaks the workload later. A node that does not answer,
//! or a running pod that has no records, is therefore an error.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Resource, ResourceExt};
use wasmlsm_agent::query::{LogItem, PodNames, Question};
use wasmlsm_audit::{Record, learn};
use wasmlsm_policy::{PREFIX, printable};

use crate::ask::ask;
use crate::connection::{Cluster, plain};

const MAX_CONCURRENT_NODES: usize = 32;
/// The API server cuts a longer `generateName` short.
const MAX_GENERATE_NAME_LENGTH: usize = 58;

#[derive(clap::Args)]
pub struct Args {
    /// deployment/NAME, or pod/NAME for a single pod
    #[arg(value_name = "KIND/NAME")]
    target: String,
    /// Learn only from the containers of this name
    #[arg(long, short, value_name = "NAME")]
    container: Option<String>,
    /// The name of the SandboxPolicy. The default is that of the Deployment or pod
    #[arg(long)]
    name: Option<String>,
    /// Leave out the pods that have been deleted, such as those of an earlier image
    #[arg(long)]
    current_pods: bool,
    /// Do not ask this node, and so leave out what pods did there. It can be repeated
    #[arg(long, value_name = "NAME")]
    skip_node: Vec<String>,
}

/// A Deployment, or a single pod.
struct Workload {
    owner: Option<OwnerReference>,
    /// The pods that exist now.
    pods: Vec<Pod>,
    /// The prefixes of the names of all of its pods, deleted ones included.
    generate_names: Vec<String>,
}

pub async fn run(cluster: &Cluster, args: &Args) -> Result<String> {
    let (kind, name) = args.target.split_once('/').unwrap_or_default();
    let mut workload = match &*kind.to_lowercase() {
        "deploy" | "deployment" | "deployments" | "deployment.apps" | "deployments.apps" => {
            Workload::of_deployment(cluster, name).await?
        }
        "po" | "pod" | "pods" => {
            let pod = cluster.api::<Pod>().get(name).await.map_err(plain)?;
            Workload { owner: pod.owner_ref(&()), pods: vec![pod], generate_names: Vec::new() }
        }
        _ => bail!("cannot learn from `{}`; give deployment/NAME or pod/NAME", args.target),
    };
    if args.current_pods {
        workload.generate_names.clear();
    }
    let records = collect(cluster, args, &workload).await?;
    check_coverage(args, &workload, &records)?;

    let name = args.name.as_deref().unwrap_or(name);
    let resource = learn::Resource { name, namespace: Some(cluster.namespace()) };
    let learned = learn::sandbox_policy(records, &resource)?;
    learned.warnings.iter().for_each(|warning| warn(warning));
    Ok(learned.yaml)
}

fn warn(text: &str) {
    eprintln!("warning: {}", printable(text));
}

impl Workload {
    async fn of_deployment(cluster: &Cluster, name: &str) -> Result<Self> {
        let deployment = cluster.api::<Deployment>().get(name).await.map_err(plain)?;
        let selector = deployment.spec.as_ref().context("the Deployment has no spec")?;
        let params =
            ListParams::default().labels_from(&Selector::try_from(selector.selector.clone())?);
        let mut sets = cluster.api::<ReplicaSet>().list(&params).await.map_err(plain)?.items;
        sets.retain(|set| is_owned_by(set, &deployment));
        let mut pods = cluster.api::<Pod>().list(&params).await.map_err(plain)?.items;
        pods.retain(|pod| sets.iter().any(|set| is_owned_by(pod, set)));

        let mut generate_names = Vec::from_iter(sets.iter().map(|set| set.name_any() + "-"));
        if generate_names.iter().any(|prefix| prefix.len() > MAX_GENERATE_NAME_LENGTH) {
            warn(
                "deleted pods are left out, because with so long a name they cannot be told from those of another Deployment",
            );
            generate_names.clear();
        }
        Ok(Self { owner: deployment.owner_ref(&()), pods, generate_names })
    }
}

fn is_owned_by(object: &impl ResourceExt, owner: &impl ResourceExt) -> bool {
    object
        .owner_references()
        .iter()
        .any(|reference| Some(&reference.uid) == owner.meta().uid.as_ref())
}

fn node_of(pod: &Pod) -> Option<&String> {
    pod.spec.as_ref()?.node_name.as_ref()
}

/// Asks every node on which one of the workload's pods may have run.
async fn collect(cluster: &Cluster, args: &Args, workload: &Workload) -> Result<Vec<Record>> {
    let Workload { owner, pods, generate_names } = workload;
    let mut nodes = BTreeSet::from_iter(pods.iter().filter_map(node_of).cloned());
    nodes.retain(|node| !args.skip_node.contains(node));
    let first = nodes.first().with_context(|| {
        format!("{} has no pod on a node that could be asked; start one", args.target)
    })?;
    if !generate_names.is_empty() {
        // A tenant may not list nodes, but an agent may.
        let others = ask::<String>(cluster, owner.as_ref(), first, &Question::Nodes {}).await?;
        nodes.extend(others.into_iter().filter(|node| !args.skip_node.contains(node)));
    }
    for node in &args.skip_node {
        warn(&format!("what pods did on the node {node} is left out, so rules may be missing"));
    }

    let question = Question::AuditRecords(PodNames {
        names: pods.iter().map(ResourceExt::name_any).collect(),
        generate_names: generate_names.clone(),
        container: args.container.clone(),
    });
    let answers = nodes.iter().map(|node| ask::<LogItem>(cluster, owner.as_ref(), node, &question));
    let answers: Vec<_> = stream::iter(answers).buffered(MAX_CONCURRENT_NODES).collect().await;
    let (mut records, mut incomplete, mut errors) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
    for answer in answers {
        let items = answer.inspect_err(|error| _ = errors.insert(format!("{error:#}")));
        for item in items.unwrap_or_default() {
            match item {
                LogItem::Record(record) => records.push(*record),
                LogItem::Incomplete(pod) => _ = incomplete.insert(pod),
            }
        }
    }
    ensure!(
        errors.is_empty(),
        "{}\nNo policy is printed, because rules could be missing. To learn without a node, name it with `--skip-node`",
        Vec::from_iter(errors).join("\n")
    );
    for pod in incomplete {
        warn(&format!("the log of {pod} is incomplete, so rules may be missing"));
    }
    Ok(records)
}

/// Fails if no pod has records, or if they are missing for a running pod.
fn check_coverage(args: &Args, workload: &Workload, records: &[Record]) -> Result<()> {
    let recorded =
        BTreeSet::from_iter(records.iter().filter_map(|record| record.identity.pod.as_ref()));
    let container = args.container.as_ref().map(|name| format!(" with a container `{name}`"));
    ensure!(
        !recorded.is_empty(),
        "no pod of {}{} has run in audit mode; give it the annotation `{PREFIX}mode: audit`",
        args.target,
        container.unwrap_or_default()
    );
    for pod in &workload.pods {
        let (name, phase) =
            (pod.name_any(), pod.status.as_ref().and_then(|status| status.phase.as_deref()));
        let is_expected = phase == Some("Running")
            && pod.metadata.deletion_timestamp.is_none()
            && node_of(pod).is_some_and(|node| !args.skip_node.contains(node));
        if !is_expected || recorded.contains(&name) {
            continue;
        }
        ensure!(
            !asks_for_audit_mode(pod, args.container.as_deref()),
            "the node of {name} has no audit log of it; check that the chart's `agent.logDirectory` is the node's `dir` under `[logs]`"
        );
        warn(&format!("{name} does not run in audit mode, so what it does is left out"));
    }
    let containers = BTreeSet::from_iter(records.iter().map(|record| &*record.identity.container));
    if containers.len() > 1 {
        let names = Vec::from_iter(containers).join(", ");
        warn(&format!(
            "this policy allows all that these containers did: {names}; use `--container` to learn one for each"
        ));
    }
    Ok(())
}

/// Whether the pod's annotations put `container`, or with `None` any container, in audit mode.
fn asks_for_audit_mode(pod: &Pod, container: Option<&str>) -> bool {
    let mode = |suffix: &str| pod.annotations().get(&format!("{PREFIX}mode{suffix}"));
    let names = pod.spec.iter().flat_map(|spec| &spec.containers).map(|container| &container.name);
    (names.filter(|name| container.is_none_or(|wanted| wanted == *name)))
        .filter_map(|name| mode(&format!(".{name}")).or(mode("")))
        .any(|mode| mode.trim().eq_ignore_ascii_case("audit"))
}
