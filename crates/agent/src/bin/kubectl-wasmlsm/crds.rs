//! `kubectl wasmlsm apply-crds`: creates or updates the CustomResourceDefinitions. Helm does that
//! only on a chart's first install, so the chart runs this command before each upgrade.

use anyhow::{Context, Result};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};

use crate::connection::{Cluster, plain};

/// Applies each definition in place, which keeps the objects that are stored under it.
pub async fn apply(cluster: &Cluster) -> Result<String> {
    let definitions = Api::<CustomResourceDefinition>::all(cluster.client.clone());
    let (params, mut output) = (PatchParams::apply("wasmlsm").force(), String::new());
    for definition in wasmlsm_agent::resources::crds() {
        let name = definition.name_any();
        let applied = definitions.patch(&name, &params, &Patch::Apply(&definition)).await;
        applied.map_err(plain).with_context(|| format!("cannot apply {name}"))?;
        output += &format!("{name} applied\n");
    }
    Ok(output)
}
