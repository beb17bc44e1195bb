//! Asks one node's agent a question, through `SandboxQuery` objects.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ObjectMeta, PostParams};
use kube::{Api, ResourceExt};
use serde::de::DeserializeOwned;
use wasmlsm_agent::query::{
    Answer, NODE_LABEL, Question, SandboxQuery, SandboxQuerySpec, node_label,
};

use crate::connection::{Cluster, plain};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Returns all items of the answer of `node`. If this program is killed before it deletes a query,
/// Kubernetes deletes that query together with `owner`.
pub async fn ask<T: DeserializeOwned>(
    cluster: &Cluster,
    owner: Option<&OwnerReference>,
    node: &str,
    question: &Question,
) -> Result<Vec<T>> {
    let (queries, mut items, mut continue_from) = (cluster.api::<SandboxQuery>(), Vec::new(), None);
    loop {
        let query = SandboxQuery {
            metadata: ObjectMeta {
                generate_name: Some("kubectl-".into()),
                labels: Some([(NODE_LABEL.into(), node_label(node).into())].into()),
                owner_references: owner.map(|owner| vec![owner.clone()]),
                ..ObjectMeta::default()
            },
            spec: SandboxQuerySpec { node: node.into(), question: question.clone(), continue_from },
            status: None,
        };
        let name = match queries.create(&PostParams::default(), &query).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                bail!(
                    "this cluster has no SandboxQuery resource; install or upgrade the wasmlsm chart"
                )
            }
            created => created.map_err(plain)?.name_any(),
        };
        let answer = tokio::time::timeout(cluster.timeout, wait_for_answer(&queries, &name)).await;
        queries.delete(&name, &DeleteParams::default()).await.map_err(plain)?;
        let answer = answer.map_err(|_| {
            anyhow!(
                "the node {node} has not answered within {}; check its wasmlsm-agent pod, or raise `--timeout`",
                humantime::format_duration(cluster.timeout)
            )
        })??;
        if let Some(error) = answer.error {
            bail!("the node {node} has no answer: {error}");
        }
        for item in serde_json::Deserializer::from_slice(&answer.items.0).into_iter() {
            items.push(item.with_context(|| {
                format!("cannot read the answer of the node {node}; use the plugin of the agent's release")
            })?);
        }
        continue_from = answer.continue_from;
        if continue_from.is_none() {
            return Ok(items);
        }
    }
}

async fn wait_for_answer(queries: &Api<SandboxQuery>, name: &str) -> Result<Answer> {
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        if let Some(answer) = queries.get(name).await.map_err(plain)?.status {
            return Ok(answer);
        }
    }
}
