//! The `status` of each kind.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What the agents have found in a policy.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PolicyStatus {
    /// The number of rules, if the policy is valid.
    pub rules: Option<i64>,
    /// `Ready` says whether tasks can use the policy. If not, its message has the error.
    pub conditions: Option<Vec<Condition>>,
}

/// What the agents have found in a constraint.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ConstraintStatus {
    /// `Ready` says whether the constraint and the policies that it names are valid. If not, its
    /// message has the error.
    pub conditions: Option<Vec<Condition>>,
}
