//! The Rust types of the custom resources, from which `deploy/chart/crds` is generated.
//!
//! The types define the schemas, with which the API server refuses mistakes. The agent does not read
//! resources through them: it passes each `spec` on unchanged, so that a field from a newer version
//! is an error and not a rule that was dropped.

mod constraint;
mod patterns;
mod policy;
mod status;

pub use constraint::{SandboxConstraint, SandboxConstraintSpec};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use kube::api::ApiResource;
pub use policy::{
    ClusterSandboxPolicy, ClusterSandboxPolicySpec, PolicyDocument, SandboxPolicy,
    SandboxPolicySpec,
};
pub use status::{ConstraintStatus, PolicyStatus};
use wasmlsm_policy::cluster::Kind;

/// The CustomResourceDefinition of each kind.
pub fn crds() -> Vec<CustomResourceDefinition> {
    let query = crate::query::SandboxQuery::crd();
    vec![SandboxPolicy::crd(), ClusterSandboxPolicy::crd(), SandboxConstraint::crd(), query]
}

/// Where the API server serves `kind`.
pub(crate) fn api_resource(kind: Kind) -> ApiResource {
    match kind {
        Kind::SandboxPolicy => SandboxPolicy::api_resource(),
        Kind::ClusterSandboxPolicy => ClusterSandboxPolicy::api_resource(),
        Kind::SandboxConstraint => SandboxConstraint::api_resource(),
    }
}
