//! The order in which a policy's name is looked up: the node's files, the pod's namespace, and then
//! the cluster.

use super::kind::policy_title;
use crate::document::{self, Format};
use crate::{Diagnostics, Library, Policy};

/// A source of SandboxPolicy and ClusterSandboxPolicy resources. In each method, a `namespace` of
/// `None` stands for the cluster.
pub trait Resources {
    /// Returns the [document](super::policy_text) of the policy `name`, if there is one.
    fn document(&self, namespace: Option<&str>, name: &str) -> Result<Option<String>, Diagnostics>;

    /// The names of the policies.
    fn names(&self, namespace: Option<&str>) -> Vec<String>;
}

/// The named policies that one task can refer to.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    /// The node's own policies.
    pub node: &'a dyn Library,
    /// The cluster's policies.
    pub resources: &'a dyn Resources,
    /// The namespace of the task's pod, if it has one.
    pub namespace: Option<&'a str>,
}

impl Scope<'_> {
    /// The scope of a constraint's references, in which no tenant can define a name.
    pub fn without_namespace(self) -> Self {
        Self { namespace: None, ..self }
    }

    fn namespaces(&self) -> impl Iterator<Item = Option<&str>> {
        self.namespace.map(Some).into_iter().chain([None])
    }

    /// The title and the document of the first resource that is called `name`.
    fn find_resource(&self, name: &str) -> Result<Option<(String, String)>, Diagnostics> {
        for namespace in self.namespaces() {
            if let Some(text) = self.resources.document(namespace, name)? {
                return Ok(Some((policy_title(namespace, name), text)));
            }
        }
        Ok(None)
    }
}

impl Library for Scope<'_> {
    /// A faulty policy is an error, and is never passed over for the next one of that name.
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics> {
        if let Some(policy) = self.node.find(name)? {
            return Ok(Some(policy));
        }
        let found = self.find_resource(name)?;
        found.map(|(title, text)| document::parse(&title, &text, Format::Yaml, None)).transpose()
    }

    fn origin(&self, name: &str) -> Option<String> {
        if Policy::built_in(name).is_some() || self.node.find(name) != Ok(None) {
            return None;
        }
        self.find_resource(name).ok()?.map(|(title, _)| title)
    }

    fn names(&self) -> Vec<String> {
        let mut names = self.node.names();
        names.extend(self.namespaces().flat_map(|namespace| self.resources.names(namespace)));
        names.sort();
        names.dedup();
        names
    }
}
