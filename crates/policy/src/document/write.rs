//! A policy as a document that parses back to it.

use std::fmt::{Display, Write};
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
    /// The one that the name of a file implies.
    pub fn of(path: &Path) -> Self {
        match path.extension().map(|own| own.to_ascii_lowercase()) {
            Some(own) if own == "toml" => Self::Toml,
            Some(own) if own == "json" => Self::Json,
            _ => Self::Yaml,
        }
    }
}

/// Lists of rules, each under its key.
type Section = Vec<(&'static str, Vec<String>)>;

impl Rules {
    /// The text of each rule, under `fs`, `net`, `dev` or `ipc`. No list is empty.
    pub fn texts(&self) -> Section {
        fn texts(rules: &[impl Display]) -> Vec<String> {
            rules.iter().map(ToString::to_string).collect()
        }
        let lists = [texts(&self.fs), texts(&self.net), texts(&self.dev), texts(&self.ipc)];
        super::RULE_KEYS.into_iter().zip(lists).filter(|(_, list)| !list.is_empty()).collect()
    }
}

enum Item {
    Text(String),
    List(Vec<String>),
    Table(Vec<(String, Item)>),
}

/// The document for `policy`, with a rule on each line.
pub fn write(policy: &Policy, style: Style) -> String {
    let section = |rules: &Rules| {
        Item::Table(
            rules.texts().into_iter().map(|(key, own)| (key.into(), Item::List(own))).collect(),
        )
    };
    let mut top = vec![("version".to_owned(), Item::Text("1".into()))];
    top.extend(policy.name.as_deref().map(|name| ("name".into(), Item::Text(quoted(name)))));
    top.extend(policy.capabilities.map(|own| ("capabilities".into(), Item::List(own.names()))));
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
