//! The `spec` of a SandboxPolicy or a ClusterSandboxPolicy, which is a policy document.

use serde_json::Value;

use super::kind::{error, policy_title};
use crate::document::{self, Format};
use crate::rule::is_policy_name;
use crate::{Diagnostics, Policy};

/// The policy document that `spec` stands for. Each rule has a line to itself, so that an error can
/// quote it.
pub fn policy_text(spec: &Value) -> String {
    format!("{spec:#}\n")
}

/// Fails unless an annotation could select a resource that is called `name`.
pub fn check_policy_name(namespace: Option<&str>, name: &str) -> Result<(), Diagnostics> {
    let (message, help) = if Policy::built_in(name).is_some() {
        (format!("`{name}` is the name of a built-in policy"), "choose another name")
    } else if !is_policy_name(name) {
        (
            format!("`{name}` is not a valid policy name"),
            "use up to 63 letters, digits, `-` and `.`",
        )
    } else {
        return Ok(());
    };
    Err(error(&policy_title(namespace, name), message, help))
}

/// Parses the `spec` of the policy `name` of `namespace`, or of the cluster.
pub fn parse_policy(
    namespace: Option<&str>,
    name: &str,
    spec: &Value,
) -> Result<Policy, Diagnostics> {
    check_policy_name(namespace, name)?;
    let title = policy_title(namespace, name);
    if spec.is_null() {
        let help = "put the policy document under `spec`";
        return Err(error(&title, "it has no `spec`".into(), help));
    }
    let policy = document::parse(&title, &policy_text(spec), Format::Yaml, None)?;
    match field_without_list("spec", spec) {
        Some(field) => {
            let help = r#"write it as a list with each item in quotes, such as `["/data:ro"]`"#;
            Err(error(&title, format!("`{field}` is not a list of strings"), help))
        }
        None => Ok(policy),
    }
}

/// Finds a field that a document may have but the resource's schema refuses: a single rule in place
/// of a list, or an unquoted `null` in a list.
fn field_without_list(path: &str, value: &Value) -> Option<String> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .find_map(|(name, value)| field_without_list(&format!("{path}.{name}"), value)),
        Value::Array(items) if items.iter().all(Value::is_string) => None,
        Value::Null => None,
        _ if ["spec.version", "spec.name"].contains(&path) => None,
        _ => Some(path.into()),
    }
}
