//! What the SandboxConstraints of one namespace, taken together, add to the node's configuration.

use std::collections::BTreeMap;

use crate::cluster::{Constraint, Constraints, Scope};
use crate::image::Consent;
use crate::origins::{self, Source};
use crate::{Ceiling, Library, Policy, Refusal};

/// The combined constraints of a namespace. Each setting is kept with the name of the constraint
/// that it comes from, for messages.
#[derive(Debug, Clone, Default)]
pub struct NamespaceConstraints {
    pub(super) ceilings: Vec<Ceiling>,
    /// The origin of each ceiling, by its name.
    pub(super) ceiling_origins: BTreeMap<String, String>,
    /// The default policies. A faulty one stops only a task that would get it.
    defaults: Vec<Result<Source, Refusal>>,
    pub(super) audit_mode_forbidden_by: Option<String>,
    pub(super) forbids_native: bool,
    /// The strictest `imagePolicy`.
    pub(super) image_consent: Option<(Consent, String)>,
}

impl NamespaceConstraints {
    /// Combines `constraints`, and loads the policies that they name. Fails if a constraint or its
    /// ceiling is faulty.
    pub fn resolve(constraints: &Constraints, scope: Scope<'_>) -> Result<Self, Refusal> {
        let (mut all, library) = (Self::default(), scope.without_namespace());
        let mut default_names = Vec::new();
        for (name, spec) in &constraints.0 {
            let constraint =
                Constraint::parse(name, spec).map_err(|errors| Refusal::new(errors.to_string()))?;
            let origin = |policy: &str, role| {
                let policy = origins::of_named_policy(&library, policy);
                format!("{policy}, the {role} of SandboxConstraint {name}")
            };
            // The kernel allows a task 16 Landlock rulesets, so a ceiling is not repeated.
            if let Some(policy) = constraint.ceiling
                && all.ceilings.iter().all(|ceiling| ceiling.name != policy)
            {
                all.ceilings.push(load_ceiling(name, &policy, &library)?);
                all.ceiling_origins.insert(policy.clone(), origin(&policy, "ceiling"));
            }
            if let Some(policy) = constraint.default_policy
                && !default_names.contains(&policy)
            {
                let origin = origin(&policy, "default policy");
                let loaded = load(name, "defaultPolicy", &policy, &library);
                all.defaults.push(loaded.map(|policy| Source { origin, policy }));
                default_names.push(policy);
            }
            if constraint.audit_mode == Some(false) {
                all.audit_mode_forbidden_by = Some(name.clone());
            }
            all.forbids_native |= constraint.native == Some(false);
            let consent = constraint.image_policy.map(|consent| (consent, name.clone()));
            all.image_consent = all.image_consent.max(consent);
        }
        Ok(all)
    }

    /// The rules of all default policies together, or `None` if no constraint has one.
    pub fn default_policy(&self) -> Result<Option<Policy>, Refusal> {
        let mut combined = None;
        for source in &self.defaults {
            combined.get_or_insert_with(Policy::default).add(source.clone()?.policy);
        }
        Ok(combined)
    }

    /// The default policies that are not faulty.
    pub(super) fn default_sources(&self) -> Vec<Source> {
        self.defaults.iter().flatten().cloned().collect()
    }
}

fn refusal(constraint: &str, field: &str, cause: &str) -> Refusal {
    Refusal::new(format!("the `{field}` of SandboxConstraint {constraint} cannot be used: {cause}"))
}

/// Loads the policy `name`, which is the value of `field` in `constraint`.
fn load(
    constraint: &str,
    field: &str,
    name: &str,
    library: &dyn Library,
) -> Result<Policy, Refusal> {
    let found = Policy::built_in(name).map_or_else(|| library.find(name), |found| Ok(Some(found)));
    let cause = match found {
        Ok(Some(policy)) => return Ok(policy),
        Ok(None) => format!(
            "there is no ClusterSandboxPolicy `{name}`; create it, or put a file of that name \
             among each node's policies"
        ),
        Err(errors) => errors.to_string(),
    };
    Err(refusal(constraint, field, &cause))
}

fn load_ceiling(constraint: &str, name: &str, library: &dyn Library) -> Result<Ceiling, Refusal> {
    let policy = load(constraint, "ceiling", name, library)?;
    if let Some((message, help)) = Ceiling::faults(name, &policy).first() {
        return Err(refusal(constraint, "ceiling", &format!("{message}; {help}")));
    }
    Ok(Ceiling { constraint: Some(constraint.into()), ..Ceiling::new(name, policy) })
}
