//! Writes a policy as a document that parses back to the same policy.

use std::fmt::Write;
use std::path::Path;

use crate::{Policy, Rules, quoted};

/// The syntax to write.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Style {
    Yaml,
    Toml,
    Json,
}

impl Style {
    /// The syntax that the extension of `path` implies. The default is YAML.
    pub fn of(path: &Path) -> Self {
        match path.extension().map(|extension| extension.to_ascii_lowercase()) {
            Some(extension) if extension == "toml" => Self::Toml,
            Some(extension) if extension == "json" => Self::Json,
            _ => Self::Yaml,
        }
    }
}

/// A value in the document that is being written. `Text` is already quoted where necessary.
enum Item {
    Text(String),
    List(Vec<String>),
    Table(Vec<(String, Item)>),
}

/// Writes `policy` as a document with one rule on each line.
pub fn write(policy: &Policy, style: Style) -> String {
    let section = |rules: &Rules| {
        Item::Table(
            rules.texts().into_iter().map(|(key, texts)| (key.into(), Item::List(texts))).collect(),
        )
    };
    let mut top = vec![("version".to_owned(), Item::Text("1".into()))];
    top.extend(policy.name.as_deref().map(|name| ("name".into(), Item::Text(quoted(name)))));
    top.extend(
        policy
            .capabilities
            .map(|capabilities| ("capabilities".into(), Item::List(capabilities.names()))),
    );
    for (key, rules) in policy.sections().into_iter().filter(|(_, rules)| !rules.is_empty()) {
        top.push((key.into(), section(rules)));
    }
    let functions = (policy.functions.iter()).map(|(name, rules)| {
        (quoted(name), section(&Rules { fs: rules.clone(), ..Rules::default() }))
    });
    top.extend(
        (functions.len() > 0).then(|| ("functions".into(), Item::Table(functions.collect()))),
    );

    let mut text = String::new();
    // Writing to a `String` does not fail.
    let _ = match style {
        Style::Yaml => yaml(&mut text, &top, ""),
        Style::Toml => toml(&mut text, &top, ""),
        Style::Json => writeln!(text, "{}", json(&Item::Table(top), "")),
    };
    text
}

fn yaml(out: &mut String, table: &[(String, Item)], indent: &str) -> std::fmt::Result {
    table.iter().try_for_each(|(key, item)| match item {
        Item::Text(text) => writeln!(out, "{indent}{key}: {text}"),
        Item::List(list) if list.is_empty() => writeln!(out, "{indent}{key}: []"),
        Item::List(list) => {
            writeln!(out, "{indent}{key}:")?;
            list.iter().try_for_each(|text| writeln!(out, "{indent}  - {}", quoted(text)))
        }
        Item::Table(inner) => {
            writeln!(out, "{indent}{key}:")?;
            yaml(out, inner, &format!("{indent}  "))
        }
    })
}

fn toml(out: &mut String, table: &[(String, Item)], prefix: &str) -> std::fmt::Result {
    table.iter().try_for_each(|(key, item)| match item {
        Item::Text(text) => writeln!(out, "{key} = {text}"),
        Item::List(list) => {
            writeln!(out, "{key} = [")?;
            list.iter().try_for_each(|text| writeln!(out, "    {},", quoted(text)))?;
            writeln!(out, "]")
        }
        Item::Table(inner) => {
            writeln!(out, "\n[{prefix}{key}]")?;
            toml(out, inner, &format!("{prefix}{key}."))
        }
    })
}

fn json(item: &Item, indent: &str) -> String {
    let inner = format!("{indent}  ");
    let (open, close, parts): (_, _, Vec<_>) = match item {
        Item::Text(text) => return text.clone(),
        Item::List(list) => ('[', ']', list.iter().map(|text| quoted(text)).collect()),
        Item::Table(table) => {
            let name = |key: &str| if key.starts_with('"') { key.into() } else { quoted(key) };
            let entry =
                |(key, item): &(String, Item)| format!("{}: {}", name(key), json(item, &inner));
            ('{', '}', table.iter().map(entry).collect())
        }
    };
    match parts.is_empty() {
        true => format!("{open}{close}"),
        false => format!("{open}\n{inner}{}\n{indent}{close}", parts.join(&format!(",\n{inner}"))),
    }
}
