//! Converts from and to the format of Dmng: JSON with lists of paths to read, to write and to
//! execute.

use serde_json::json;

use super::reader::{Reader, field, items};
use crate::diagnostic::suggest;
use crate::document::tree::Node;
use crate::rule::{FileRule, RulePath};
use crate::{Policy, Rights, printable};

const LISTS: [(&str, Rights); 3] =
    [("read", Rights::RO), ("write", Rights::CHANGE), ("exec", Rights::EXECUTE)];

pub(super) fn read(reader: &mut Reader, root: &Node, pick: Option<&str>) {
    let top = root.entries(&["policies"], &mut reader.errors);
    let mut policies = Vec::new();
    for policy in items(reader.require(root, &top, &["policies"])) {
        let entries = policy.entries(&["policy_name", "read", "write", "exec"], &mut reader.errors);
        let name = reader.require(policy, &entries, &["policy_name"]);
        policies.extend(name.map(|name| (name, entries)));
    }
    let names: Vec<_> = policies.iter().filter_map(|(name, _)| name.scalar()).collect();
    policies.retain(|(name, _)| pick.is_none() || name.scalar() == pick);
    let [(name, entries)] = &policies[..] else {
        let (message, help) = match (pick, policies.len()) {
            _ if !reader.errors.is_empty() => return,
            (None, 0) => ("there is no policy".into(), "add one".into()),
            (None, _) => (
                "there are several policies".into(),
                format!("pick one with `--name`: {}", names.join(", ")),
            ),
            (Some(name), 0) => (format!("no policy is called `{name}`"), suggest(name, names)),
            (Some(name), _) => {
                (format!("several policies are called `{name}`"), "rename one".into())
            }
        };
        return reader
            .errors
            .push(top.first().map_or(root, |(_, key, _)| key).error(message, help));
    };
    reader.name(name);
    for (key, rights) in LISTS {
        for item in items(field(entries, &[key])) {
            let path = reader.text(item).map(|path| RulePath::Literal(path.into()));
            let rule = path.and_then(|path| reader.file_rule(item, path, rights, false));
            reader.policy.allow.fs.extend(rule);
        }
    }
}

/// Writes `policy` in Dmng's format. Dmng's three lists are coarser than wasmlsm's flags, so this
/// also returns a rule for each path that gains rights, with the rights that it gains.
///
/// The error is the first rule that the format cannot express.
pub fn write(policy: &Policy, name: &str) -> Result<(String, Vec<FileRule>), String> {
    let mut expressible = Policy { name: policy.name.clone(), ..Policy::default() };
    expressible.allow.fs.clone_from(&policy.allow.fs);
    expressible.allow.fs.retain(|rule| {
        matches!(rule.path, RulePath::Literal(_)) && !rule.rights().contains(Rights::IOCTL)
    });
    if let Some(other) = policy.difference(&expressible).first() {
        return Err(format!("{}: {}", other.key, other.rule));
    }
    let rules = &expressible.allow.fs;
    let mut entry = json!({ "policy_name": policy.name.as_deref().unwrap_or(name) });
    for (key, rights) in LISTS {
        let listed = rules.iter().filter(|rule| rule.rights().intersects(rights));
        entry[key] = listed.map(|rule| rule.path.as_path().to_string_lossy()).collect();
    }
    let widened = rules.iter().filter_map(|rule| {
        let granted = LISTS
            .map(|(_, rights)| rights)
            .into_iter()
            .filter(|rights| rights.intersects(rule.rights()));
        let is_directory = !Rights::ON_FILE.contains(rule.rights());
        let gained = (granted.collect::<Rights>() - rule.rights())
            & if is_directory { Rights::all() } else { Rights::ON_FILE };
        (!gained.is_empty()).then(|| FileRule::new(rule.path.clone(), gained, false))
    });
    let text = format!("{:#}", json!({ "policies": [entry] }));
    Ok((text.lines().map(|line| printable(line) + "\n").collect(), widened.collect()))
}
