//! Kubernetes label selectors.

use std::collections::BTreeMap;

use serde::Deserialize;

/// The labels of a namespace.
pub type Labels = BTreeMap<String, String>;

/// A label selector. An empty one matches everything.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct Selector {
    match_labels: Option<Labels>,
    match_expressions: Option<Vec<Requirement>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Requirement {
    key: String,
    operator: Operator,
    values: Option<Vec<String>>,
}

#[derive(Debug, Clone, Copy, Deserialize)]
enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl Selector {
    pub fn matches(&self, labels: &Labels) -> bool {
        self.match_labels.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
            && self.requirements().all(|requirement| requirement.matches(labels))
    }

    /// The key of the first requirement whose values do not suit its operator.
    pub fn faulty_key(&self) -> Option<&str> {
        let is_faulty = |requirement: &&Requirement| {
            matches!(requirement.operator, Operator::In | Operator::NotIn)
                == requirement.values().is_empty()
        };
        self.requirements().find(is_faulty).map(|requirement| &*requirement.key)
    }

    fn requirements(&self) -> impl Iterator<Item = &Requirement> {
        self.match_expressions.iter().flatten()
    }
}

impl Requirement {
    fn values(&self) -> &[String] {
        self.values.as_deref().unwrap_or_default()
    }

    fn matches(&self, labels: &Labels) -> bool {
        let value = labels.get(&self.key);
        let is_listed = value.is_some_and(|value| self.values().contains(value));
        match self.operator {
            Operator::In => is_listed,
            Operator::NotIn => !is_listed,
            Operator::Exists => value.is_some(),
            Operator::DoesNotExist => value.is_none(),
        }
    }
}
