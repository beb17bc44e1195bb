//! Decides the `Ready` condition of a resource.
//!
//! The result depends only on the cluster's resources, and not on the node, so that all agents agree.

use serde_json::Value;
use wasmlsm_policy::cluster::{self, Constraint, Constraints, Resources, Scope};
use wasmlsm_policy::node::NamespaceConstraints;
use wasmlsm_policy::{BuiltIn, Diagnostic, Diagnostics, Policy};

const MAX_ERRORS: usize = 5;
const MAX_MESSAGE_BYTES: usize = 2000;
/// The largest policy that an agent parses. Parsing can take a thousand times a policy's size in
/// memory, so without these limits one tenant could stop the agents of all nodes.
const MAX_CHECKED_BYTES: usize = 64 << 10;
const MAX_CHECKED_RULES: usize = 1000;
const MAX_CHECKED_RULE_BYTES: usize = 1 << 10;

/// The content of a resource's status, apart from times and generations.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Readiness {
    /// This is `None` for a policy that is too large to be checked.
    pub is_ready: Option<bool>,
    pub reason: &'static str,
    pub message: String,
    /// The number of rules of a valid policy.
    pub rules: Option<usize>,
}

impl Readiness {
    pub fn of_policy(namespace: Option<&str>, name: &str, spec: &Value) -> Self {
        if cluster::policy_text(spec).len() > MAX_CHECKED_BYTES
            || count_rules(spec).is_none_or(|count| count > MAX_CHECKED_RULES)
        {
            let message = format!(
                "an agent checks only a policy of up to {MAX_CHECKED_BYTES} bytes, with up to \
                 {MAX_CHECKED_RULES} rules of up to {MAX_CHECKED_RULE_BYTES} bytes each; tasks can \
                 use this one if it is valid, so run `wasmlsm check` on it"
            );
            return Self { is_ready: None, reason: "NotChecked", message, rules: None };
        }
        match cluster::parse_policy(namespace, name, spec) {
            Ok(policy) => Self::ready(Some(policy.rule_count())),
            Err(errors) => Self::invalid(&errors),
        }
    }

    pub fn of_constraint(name: &str, spec: &Value, resources: &dyn Resources) -> Self {
        let constraint = match Constraint::parse(name, spec) {
            Ok(constraint) => constraint,
            Err(errors) => return Self::invalid(&errors),
        };
        let is_missing = |name: &&str| {
            Policy::built_in(name).is_none() && resources.document(None, name) == Ok(None)
        };
        if let Some(name) = constraint.references().find(is_missing) {
            let message = format!(
                "there is no ClusterSandboxPolicy `{name}`, so a task that needs it starts only on \
                 a node that has a policy file of that name"
            );
            return Self::not_ready("PolicyNotFound", message);
        }
        let alone = Constraints([(name.into(), spec.clone())].into());
        let scope = Scope { node: &BuiltIn, resources, namespace: None };
        match NamespaceConstraints::resolve(&alone, scope).and_then(|all| all.default_policy()) {
            Ok(_) => Self::ready(None),
            Err(refusal) => Self::not_ready("PolicyInvalid", refusal.to_string()),
        }
    }

    fn ready(rules: Option<usize>) -> Self {
        Self { is_ready: Some(true), reason: "Valid", message: String::new(), rules }
    }

    fn invalid(errors: &Diagnostics) -> Self {
        let shown = errors.0.iter().take(MAX_ERRORS).map(Diagnostic::with_quoted_line);
        Self::not_ready("Invalid", Vec::from_iter(shown).join(" | "))
    }

    fn not_ready(reason: &'static str, mut message: String) -> Self {
        if message.len() > MAX_MESSAGE_BYTES {
            message.replace_range(message.floor_char_boundary(MAX_MESSAGE_BYTES).., "…");
        }
        Self { is_ready: Some(false), reason, message, rules: None }
    }
}

/// The most rules that `value` could have, or `None` if one of them is too long to be checked.
fn count_rules(value: &Value) -> Option<usize> {
    match value {
        Value::Object(fields) => fields.values().map(count_rules).sum(),
        Value::Array(items) => items.iter().map(count_rules).sum(),
        Value::String(text) => {
            let rules = text.split([';', '\n', '\r']);
            rules.map(|rule| (rule.len() <= MAX_CHECKED_RULE_BYTES).then_some(1_usize)).sum()
        }
        _ => Some(0),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_policy_that_could_exhaust_the_agent_is_not_parsed() {
        let readiness = |rules: Vec<String>| {
            let spec = json!({ "allow": { "fs": rules } });
            Readiness::of_policy(Some("team"), "web", &spec).is_ready
        };
        let rule = |length: usize| format!("/{}:R", "a".repeat(length));
        assert_eq!(readiness(vec![rule(1); MAX_CHECKED_RULES]), Some(true));
        assert_eq!(readiness(vec!["/a:R; /b".into()]), Some(false));

        assert_eq!(readiness(vec![rule(1); MAX_CHECKED_RULES + 1]), None);
        assert_eq!(readiness(vec![rule(200); 500]), None);
        assert_eq!(readiness(vec!["a;a\na\r".repeat(400)]), None);
        assert_eq!(readiness(vec![format!("/:rw{}", ",R".repeat(600))]), None);
    }
}
