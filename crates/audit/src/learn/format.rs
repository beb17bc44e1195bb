//! Writes a learned policy in the forms in which clients and Kubernetes take it.

use wasmlsm_policy::document::{self, Style};
use wasmlsm_policy::{PREFIX, Policy, printable, quoted};

use super::error::Error;

/// Kubernetes allows this many bytes in a name, and in an annotation's key after its prefix.
const MAX_NAME_BYTES: usize = 63;
/// Kubernetes allows this many bytes in all the annotations of one object together.
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

/// The name and the namespace of a `SandboxPolicy`.
#[derive(Debug, Clone, Copy)]
pub struct Resource<'a> {
    /// The name by which a pod's `policy` annotation refers to the resource.
    pub name: &'a str,
    /// The namespace. Without one, `kubectl` chooses it.
    pub namespace: Option<&'a str>,
}

/// The annotations that request `policy`, as keys without their prefix, each with the items of its
/// value. A policy with more than allow and deny rules becomes one `policy-inline` annotation.
fn annotations(policy: &Policy) -> Vec<(String, Vec<String>)> {
    let rules_only =
        Policy { allow: policy.allow.clone(), deny: policy.deny.clone(), ..Policy::default() };
    let mut pairs = Vec::new();
    if rules_only == *policy {
        for (effect, rules) in [("allow", &policy.allow), ("deny", &policy.deny)] {
            let texts = rules.texts().into_iter();
            pairs.extend(texts.map(|(kind, rules)| (format!("{kind}-{effect}"), rules)));
        }
    } else {
        // No string in a document has a line break, so this removes only the layout.
        let json = document::write(policy, Style::Json).lines().map(str::trim_start).collect();
        pairs.push(("policy-inline".into(), vec![json]));
    }
    // Without this, a policy that grants nothing would leave the task the node's default policy.
    pairs.extend((!policy.grants_anything()).then(|| ("policy".into(), vec!["none".into()])));
    pairs
}

/// Formats `policy` as one line of `--annotation` flags, quoted so that a shell expands nothing.
pub fn client_flags(policy: &Policy) -> String {
    let flags = annotations(policy).into_iter().map(|(key, items)| {
        format!("--annotation '{PREFIX}{key}={}'", items.join(";").replace('\'', r"'\''"))
    });
    Vec::from_iter(flags).join(" ") + "\n"
}

/// Formats the `metadata` of a pod or a pod template. Each policy comes with the name of its
/// container, or with `None` if it is for the whole pod.
pub fn pod_metadata<'a>(
    policies: impl IntoIterator<Item = (Option<&'a str>, &'a Policy)>,
) -> Result<String, Error> {
    let (mut text, mut bytes) = ("metadata:\n  annotations:\n".to_owned(), 0);
    for (container, policy) in policies {
        for (key, items) in annotations(policy) {
            let key = container.map_or(key.clone(), |container| format!("{key}.{container}"));
            let value = items.join("\n");
            bytes += PREFIX.len() + key.len() + value.len();
            if key.len() > MAX_NAME_BYTES || bytes > MAX_ANNOTATION_BYTES {
                return Err(Error::TooLargeForAnnotations);
            }
            // A block has no escapes, so it cannot hold every character.
            let is_plain = |item: &String| printable(item) == *item;
            let value = match items.len() > 1 && items.iter().all(is_plain) {
                true => format!("|-\n      {}", items.join("\n      ")),
                false => quoted(&value),
            };
            let key = format!("{PREFIX}{key}");
            let key = if container.is_none_or(is_dns_name) { key } else { quoted(&key) };
            text += &format!("    {key}: {value}\n");
        }
    }
    Ok(text)
}

/// Formats `policy` as a `SandboxPolicy` in YAML.
pub fn sandbox_policy(policy: &Policy, resource: &Resource<'_>) -> Result<String, Error> {
    let mut text = "apiVersion: wasmlsm.io/v1alpha1\nkind: SandboxPolicy\nmetadata:\n".to_owned();
    if Policy::BUILT_IN.contains(&resource.name) {
        return Err(Error::InvalidName(resource.name.into()));
    }
    for (key, name) in [("name", Some(resource.name)), ("namespace", resource.namespace)] {
        match name {
            Some(name) if is_dns_name(name) => text += &format!("  {key}: {}\n", quoted(name)),
            Some(name) => return Err(Error::InvalidName(printable(name))),
            None => {}
        }
    }
    let document = document::write(policy, Style::Yaml);
    let lines = document.lines().filter(|line| !line.starts_with("version:"));
    let spec = String::from_iter(lines.map(|line| format!("\n  {line}")));
    Ok(format!("{text}spec:{}\n", if spec.is_empty() { " {}" } else { &spec }))
}

fn is_dns_name(name: &str) -> bool {
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    name.len() <= MAX_NAME_BYTES && name.split('.').all(is_label)
}
