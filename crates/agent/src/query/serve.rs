//! Watches the queries for this node, and writes the answer to each.

use anyhow::{Context, Result};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::{Namespace, Node};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, CustomResourceExt, ResourceExt};
use serde_json::json;

use super::answer::{NodeFiles, Page};
use super::resource::{Answer, NODE_LABEL, Question, SandboxQuery, node_label};
use crate::object::Object;

/// The label that the RuntimeClass selects.
const RUNTIME_NODES: &str = "wasmlsm.io/runtime=true";
/// A page is held in memory as a whole, and tenants choose how large their queries are.
const QUERIES_PER_PAGE: u32 = 10;
const NODES_PER_PAGE: u32 = 500;

/// Answers queries for as long as the agent runs. Tenants write them, so they are fetched and
/// answered one at a time, and none is kept in memory.
pub async fn serve(client: Client, node: &str, files: NodeFiles) {
    let selector = format!("{NODE_LABEL}={}", node_label(node));
    let config = watcher::Config::default().labels(&selector).page_size(QUERIES_PER_PAGE);
    let queries =
        watcher(Api::<Object>::all_with(client.clone(), &SandboxQuery::api_resource()), config);
    let mut queries = std::pin::pin!(queries.default_backoff().applied_objects());
    while let Some(query) = queries.next().await {
        let outcome = match query {
            Ok(query) => handle(&client, node, &files, &query).await,
            Err(error) => Err(error.into()),
        };
        if let Err(error) = outcome {
            tracing::warn!("cannot answer a SandboxQuery: {error}");
        }
    }
}

async fn handle(client: &Client, node: &str, files: &NodeFiles, changed: &Object) -> Result<()> {
    let (name, namespace) = (changed.name_any(), changed.namespace().unwrap_or_default());
    let queries = Api::<SandboxQuery>::namespaced(client.clone(), &namespace);
    let query = queries.get_opt(&name).await?;
    let Some(query) = query.filter(|query| query.spec.node == node && query.status.is_none())
    else {
        return Ok(());
    };
    let (files, from) = (files.clone(), query.spec.continue_from.clone());
    let answer = match query.spec.question.clone() {
        Question::Nodes {} => runtime_nodes(client, from).await,
        Question::Policy { task } => {
            tokio::task::spawn_blocking(move || files.policy(&namespace, &task, from)).await?
        }
        Question::AuditRecords(pods) => {
            let object = Api::<Namespace>::all(client.clone()).get_metadata(&namespace).await?;
            let created = object.creation_timestamp().context("a namespace has no age")?.0.into();
            let read = move || files.records((&namespace, created), &pods, from);
            tokio::task::spawn_blocking(read).await?
        }
    };
    let refusal = |error| Answer { error: Some(format!("{error:#}")), ..Answer::default() };
    // The version keeps the answer from reaching a later query of the same name.
    let metadata = json!({ "resourceVersion": query.resource_version() });
    let patch = json!({ "metadata": metadata, "status": answer.unwrap_or_else(refusal) });
    queries.patch_status(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    Ok(())
}

async fn runtime_nodes(client: &Client, from: Option<String>) -> Result<Answer> {
    let params = ListParams::default().labels(RUNTIME_NODES).limit(NODES_PER_PAGE);
    let params = ListParams { continue_token: from, ..params };
    let nodes = Api::<Node>::all(client.clone()).list_metadata(&params).await?;
    let mut page = Page::default();
    nodes.iter().try_for_each(|node| page.push(&node.name_any()))?;
    Ok(page.finish(nodes.metadata.continue_.filter(|token| !token.is_empty())))
}
