//! The `spec` of a SandboxConstraint, and the namespaces that it applies to.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::kind::error;
use super::selector::{Labels, Selector};
use crate::image::Consent;
use crate::rule::is_policy_name;
use crate::{Diagnostics, suggest};

/// The `spec` of each of several constraints, by name.
///
/// A `spec` is kept as it was written. A field that this version does not know then stops the tasks
/// that it applies to, and is not lost on the way to the shim.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Constraints(pub BTreeMap<String, Value>);

/// A valid `spec` of a SandboxConstraint.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Constraint {
    namespace_selector: Option<Selector>,
    /// The name of the policy that no task may exceed.
    pub ceiling: Option<String>,
    /// The name of the policy of a task whose annotations grant nothing.
    pub default_policy: Option<String>,
    pub(crate) audit_mode: Option<bool>,
    pub(crate) native: Option<bool>,
    pub(crate) image_policy: Option<Consent>,
}

impl Constraints {
    /// The constraints that apply to a namespace with `labels`. A constraint whose selector is
    /// faulty applies to every namespace, because it may have been meant for any of them.
    pub fn matching(&self, labels: &Labels) -> Self {
        let applies = |spec: &Value| {
            Selector::deserialize(&spec["namespaceSelector"]).map_or(true, |selector| {
                selector.faulty_key().is_some() || selector.matches(labels)
            })
        };
        let matching = self.0.iter().filter(|(_, spec)| applies(spec));
        Self(matching.map(|(name, spec)| (name.clone(), spec.clone())).collect())
    }
}

impl Constraint {
    /// The fields of a `spec`.
    pub const FIELDS: [&str; 6] =
        ["namespaceSelector", "ceiling", "defaultPolicy", "auditMode", "native", "imagePolicy"];

    /// Parses the `spec` of the constraint `name`.
    pub fn parse(name: &str, spec: &Value) -> Result<Self, Diagnostics> {
        let fail = |message, help: &str| error(&format!("SandboxConstraint {name}"), message, help);
        let fields = spec.as_object().ok_or_else(|| {
            fail("it has no `spec` with fields".into(), &suggest("", Self::FIELDS))
        })?;
        // serde does not say which field an error is in, so each is first read by itself.
        for (field, value) in fields {
            if !Self::FIELDS.contains(&&**field) {
                return Err(fail(
                    format!("unknown field `{field}`"),
                    &suggest(field, Self::FIELDS),
                ));
            }
            Self::deserialize(serde_json::json!({ field: value }))
                .map_err(|cause| fail(format!("`{field}`: {cause}"), "correct it"))?;
        }
        let constraint =
            Self::deserialize(spec).map_err(|cause| fail(cause.to_string(), "correct it"))?;
        if let Some(key) = constraint.namespace_selector.as_ref().and_then(Selector::faulty_key) {
            let message = format!("the requirement for the label `{key}` has the wrong `values`");
            return Err(fail(
                message,
                "give values for `In` and `NotIn`, and for no other operator",
            ));
        }
        if let Some(name) = constraint.references().find(|name| !is_policy_name(name)) {
            let message = format!("`{name}` is not the name of a policy");
            return Err(fail(message, "name a ClusterSandboxPolicy"));
        }
        Ok(constraint)
    }

    /// The names of the policies that the constraint refers to.
    pub fn references(&self) -> impl Iterator<Item = &str> {
        self.ceiling.iter().chain(&self.default_policy).map(String::as_str)
    }
}
