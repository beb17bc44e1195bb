//! The kinds of resource, and how messages refer to one.

use crate::Diagnostics;

/// The `apiVersion` of every kind.
pub const API_VERSION: &str = "wasmlsm.io/v1alpha1";

/// A kind of resource.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    /// A named policy of one namespace.
    SandboxPolicy,
    /// A named policy of the whole cluster.
    ClusterSandboxPolicy,
    /// The limits and defaults of the namespaces that it selects.
    SandboxConstraint,
}

impl Kind {
    /// Every kind.
    pub const ALL: [Self; 3] =
        [Self::SandboxPolicy, Self::ClusterSandboxPolicy, Self::SandboxConstraint];

    /// The value of `kind` in a manifest.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::SandboxPolicy => "SandboxPolicy",
            Self::ClusterSandboxPolicy => "ClusterSandboxPolicy",
            Self::SandboxConstraint => "SandboxConstraint",
        }
    }
}

/// How messages refer to the policy `name` of `namespace`, or of the cluster.
pub(super) fn policy_title(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("SandboxPolicy {namespace}/{name}"),
        None => format!("ClusterSandboxPolicy {name}"),
    }
}

/// An error about the resource `title` as a whole.
pub(super) fn error(title: &str, message: String, help: &str) -> Diagnostics {
    Diagnostics::about_file(title.as_ref(), message, help)
}
