//! SandboxConstraint, which sets the limits and defaults of the namespaces that it selects.

// Clippy takes two columns of the same type for a repeated attribute.
#![allow(clippy::duplicated_attributes)]

use std::collections::BTreeMap;

use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::patterns;
use super::status::ConstraintStatus;

/// The limits and defaults of some namespaces. All constraints that select a namespace apply to it.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema, CustomResource)]
#[serde(rename_all = "camelCase")]
#[kube(
    group = "wasmlsm.io",
    version = "v1alpha1",
    kind = "SandboxConstraint",
    category = "wasmlsm",
    status = "ConstraintStatus",
    doc = "The limits and defaults for the wasmlsm tasks of the namespaces that it selects.",
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type=='Ready')].status"
    ),
    printcolumn(name = "Ceiling", type_ = "string", json_path = ".spec.ceiling"),
    printcolumn(name = "Default-Policy", type_ = "string", json_path = ".spec.defaultPolicy"),
    printcolumn(name = "Audit-Mode", type_ = "boolean", json_path = ".spec.auditMode"),
    printcolumn(name = "Native", type_ = "boolean", json_path = ".spec.native"),
    printcolumn(name = "Image-Policy", type_ = "string", json_path = ".spec.imagePolicy"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Error",
        type_ = "string",
        json_path = ".status.conditions[?(@.status=='False')].message"
    )
)]
pub struct SandboxConstraintSpec {
    /// The namespaces that the constraint applies to. Without a selector it applies to all.
    namespace_selector: Option<NamespaceSelector>,
    /// The name of the ClusterSandboxPolicy that no task may exceed.
    #[schemars(pattern(patterns::POLICY_NAME))]
    ceiling: Option<String>,
    /// The name of the ClusterSandboxPolicy of a task whose annotations grant nothing.
    #[schemars(pattern(patterns::POLICY_NAME))]
    default_policy: Option<String>,
    /// If false, a task that asks for audit mode is refused.
    audit_mode: Option<bool>,
    /// If false, only Wasm may run.
    native: Option<bool>,
    /// Whether the policy that an image carries counts by default (accept), only if the pod asks
    /// for that (ignore), or never (forbid).
    image_policy: Option<ImagePolicy>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum ImagePolicy {
    Ignore,
    Accept,
    Forbid,
}

// The schema of Kubernetes' own LabelSelector accepts any operator, with any values.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct NamespaceSelector {
    /// The labels that a namespace must have.
    match_labels: Option<BTreeMap<String, String>>,
    /// Further requirements, all of which a namespace must meet.
    #[schemars(length(max = 64))]
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, KubeSchema)]
#[x_kube(validation = Rule::new("(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)")
    .message("give values for In and NotIn, and for no other operator"))]
struct Requirement {
    /// The label's key.
    key: String,
    /// How the label is compared with the values.
    operator: Operator,
    /// The values for In and NotIn.
    values: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize, JsonSchema)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}
