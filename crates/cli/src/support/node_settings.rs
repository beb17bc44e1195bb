//! Admits a policy as the shim would, under a node's configuration and a cluster's resources.

use std::path::Path;

use anyhow::{Result, ensure};
use wasmlsm_confine::node::PolicyDirectory;
use wasmlsm_policy::cluster::Scope;
use wasmlsm_policy::document::{self, Style};
use wasmlsm_policy::node::{Config, NamespaceConstraints};
use wasmlsm_policy::{Diagnostics, POD_NAMESPACE, PREFIX, Policy, Request};

use super::cluster_resources::ClusterResources;

/// The configuration and the named policies that operators have set up for a node.
pub struct NodeSettings {
    pub config: Config,
    pub policies: PolicyDirectory,
    pub cluster: ClusterResources,
    /// Whether `cluster` has been filled from the agent's files or from `--resources`.
    pub knows_cluster: bool,
    /// The value of `--namespace`.
    pub namespace: Option<String>,
}

impl NodeSettings {
    /// The namespace of an object that names none.
    pub fn default_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// Fails if `--namespace` is not in the cluster, since a misspelt name would have no constraints.
    pub fn check_namespace(&self) -> Result<()> {
        let Some(name) = &self.namespace else { return Ok(()) };
        let is_known = self.cluster.has_namespace(name)?;
        ensure!(
            is_known || !self.knows_cluster,
            "the namespace `{name}` is not among the cluster's resources; correct its name, or give \
             its Namespace object with --resources"
        );
        if !is_known {
            anstream::eprintln!(
                "note: no agent manages this machine, so the cluster's constraints on `{name}` are \
                 unknown; give them with --resources"
            );
        }
        Ok(())
    }

    pub fn scope<'a>(&'a self, namespace: Option<&'a str>) -> Scope<'a> {
        Scope { node: &self.policies, resources: &self.cluster, namespace }
    }

    /// Parses the annotations of a task in `namespace`.
    pub fn request<'a>(
        &self,
        annotations: impl IntoIterator<Item = (&'a str, &'a str)>,
        namespace: Option<&'a str>,
        cwd: Option<&Path>,
        ephemeral_containers: &[String],
    ) -> Result<Request, Diagnostics> {
        let all = annotations.into_iter().chain(namespace.map(|name| (POD_NAMESPACE, name)));
        Request::parse_in_pod(all, cwd, &self.scope(namespace), ephemeral_containers)
    }

    /// Admits a task in `namespace` whose image has `digest`.
    pub fn admit(
        &self,
        request: Request,
        namespace: Option<&str>,
        digest: Option<&str>,
    ) -> Result<Policy> {
        let Some(name) = namespace else { return Ok(self.config.admit(request, digest)?) };
        let constraints = self.cluster.constraints_of(name)?;
        let constraints = NamespaceConstraints::resolve(&constraints, self.scope(None))?;
        let policy = self.config.clone().with_constraints(constraints).admit(request, digest)?;
        for ceiling in &policy.ceilings {
            ceiling.check_written_paths(policy.requested())?;
        }
        Ok(policy)
    }

    /// Admits a task in `namespace` that asks for just `policy`.
    pub fn admit_document(&self, policy: &Policy, namespace: &str) -> Result<Policy> {
        let (key, text) = (format!("{PREFIX}policy-inline"), document::write(policy, Style::Yaml));
        let request = self.request([(&*key, &*text)], Some(namespace), None, &[])?;
        self.admit(request, Some(namespace), None)
    }
}
