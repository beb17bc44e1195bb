//! SandboxPolicy and ClusterSandboxPolicy, whose `spec` is a policy document.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::patterns;
use super::status::PolicyStatus;

/// Defines a kind of policy. The two kinds differ only in the attributes that are passed in.
macro_rules! policy_kind {
    ($spec:ident, $($attributes:tt)*) => {
        /// A policy document.
        #[derive(Debug, Clone, Default, Serialize, Deserialize, KubeSchema, CustomResource)]
        #[kube(group = "wasmlsm.io", version = "v1alpha1", category = "wasmlsm", $($attributes)*)]
        #[kube(
            status = "PolicyStatus",
            validation = Rule::new("size(self.metadata.name) <= 63")
                .message("a policy's name may have at most 63 characters"),
            validation = Rule::new("!(self.metadata.name in ['none', 'container'])")
                .message("this is the name of a built-in policy; choose another name"),
            printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type=='Ready')].status"),
            printcolumn(name = "Rules", type_ = "integer", json_path = ".status.rules"),
            printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
            printcolumn(name = "Error", type_ = "string", json_path = ".status.conditions[?(@.status=='False')].message")
        )]
        pub struct $spec {
            /// The rules.
            #[serde(flatten)]
            pub document: PolicyDocument,
        }
    };
}

policy_kind!(
    SandboxPolicySpec,
    kind = "SandboxPolicy",
    namespaced,
    doc = "A policy that the pods of its namespace select with the annotation wasmlsm.io/policy."
);
policy_kind!(
    ClusterSandboxPolicySpec,
    kind = "ClusterSandboxPolicy",
    doc = "A policy that any pod can select with the annotation wasmlsm.io/policy, and that a SandboxConstraint can name."
);

/// A policy document.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct PolicyDocument {
    /// The version of the document's format, which is 1.
    #[schemars(extend("enum" = [1, "1"]))]
    version: Option<IntOrString>,
    /// The name by which the IPC rules of other tasks refer to a task with this policy.
    #[schemars(pattern(patterns::POLICY_NAME))]
    name: Option<String>,
    /// The operations that the task may perform.
    allow: Option<Rules>,
    /// Exceptions to the allow rules. A deny rule takes precedence over every allow rule.
    deny: Option<Rules>,
    /// The operations that are recorded in the audit log even when they are allowed.
    audit: Option<FileAndNetworkRules>,
    /// The operations that are allowed only until the task is tainted.
    startup: Option<FileAndNetworkRules>,
    /// The operations that taint the task, which ends its startup rules.
    taint: Option<FileAndNetworkRules>,
    /// File rules by Wasm function name. They apply only while that function is on the call stack.
    functions: Option<BTreeMap<String, FileRules>>,
    /// The Linux capabilities that the process may keep. It loses all others.
    #[schemars(inner(pattern(patterns::capability())))]
    capabilities: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct FileRules {
    /// Rules of the form PATH:FLAG,FLAG, such as "/srv:ro".
    #[schemars(inner(pattern(patterns::file_rule())))]
    fs: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct FileAndNetworkRules {
    #[serde(flatten)]
    files: FileRules,
    /// Rules of the form connect|bind tcp|udp|any ADDRESS:PORTS, such as "connect tcp 10.0.0.0/8:5432".
    #[schemars(inner(pattern(patterns::NETWORK_RULE)))]
    net: Option<Vec<String>>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
struct Rules {
    #[serde(flatten)]
    files_and_network: FileAndNetworkRules,
    /// Rules of the form null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR, then r, w or rw. Put "null" in quotes.
    #[schemars(inner(pattern(patterns::DEVICE_RULE)))]
    dev: Option<Vec<String>>,
    /// Rules of the form unix|signal|sysv|mq|ptrace|all, then a peer, then signals, such as "signal web TERM".
    #[schemars(inner(pattern(patterns::IPC_RULE)))]
    ipc: Option<Vec<String>>,
}
