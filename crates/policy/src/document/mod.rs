//! Policy documents, in YAML, JSON or TOML. `policies/schema.json` describes them.

mod comments;
mod text;
pub(crate) mod tree;
mod write;

use std::ops::Range;
use std::path::Path;

pub use comments::keep_comments;
pub use text::decode;
use tree::{Node, Value};
pub use write::{Style, write};

use crate::diagnostic::Source;
use crate::rule::{Fault, FileRule, Rule, is_policy_name, parse_list};
use crate::{Capabilities, Diagnostics, Policy, Rules, limits, narrowing};

/// The keys of a document.
pub const KEYS: [&str; 9] =
    ["version", "name", "allow", "deny", "audit", "startup", "taint", "functions", "capabilities"];
/// The keys under `allow` and `deny`.
pub const RULE_KEYS: [&str; 4] = ["fs", "net", "dev", "ipc"];
/// The keys under `audit`, `startup` and `taint`.
pub const CONDITION_KEYS: [&str; 2] = ["fs", "net"];

/// The syntax of a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// YAML, of which JSON is a part.
    Yaml,
    /// TOML.
    Toml,
}

impl Format {
    /// The format that the name of a file implies.
    pub fn of(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("toml") => Self::Toml,
            _ => Self::Yaml,
        }
    }
}

/// Parses the document `text`, which errors call `name`.
///
/// `cwd` is where relative paths start, if that is known yet.
pub fn parse(
    name: &str,
    text: &str,
    format: Format,
    cwd: Option<&Path>,
) -> Result<Policy, Diagnostics> {
    limits::check_size(name, text.len())?;
    let text = text.trim_start_matches('\u{feff}');
    let mut reader = Reader { text, faults: Vec::new() };
    let policy = match Node::parse(text, format) {
        Ok(root) => reader.policy(&root, cwd),
        Err(fault) => {
            reader.faults.push(fault);
            Policy::default()
        }
    };
    reader.faults.extend(limits::count_fault(&policy));
    reader.faults.sort_by_key(|fault| fault.span.start);
    let source = Source::new(name, text);
    let errors = reader.faults.into_iter().map(|fault| fault.within(&source));
    Diagnostics::or(errors.collect(), policy)
}

struct Reader<'a> {
    text: &'a str,
    faults: Vec<Fault>,
}

impl Reader<'_> {
    fn policy(&mut self, root: &Node, cwd: Option<&Path>) -> Policy {
        let mut policy = Policy::default();
        // What `policy-inline=$(cat missing.yaml)` gives.
        if matches!(root.value, Value::Null) || self.text.trim().is_empty() {
            let help = "write `version: 1` alone for a policy that allows nothing";
            self.faults.push(Fault::new(0..0, "the document is empty", help));
        }
        for (name, _, value) in root.entries(&KEYS, &mut self.faults) {
            match name {
                "version" if value.scalar() == Some("1") => {}
                "version" => self.faults.push(value.fault(
                    "this version of wasmlsm reads documents of version 1 only",
                    "write `1`, or upgrade wasmlsm",
                )),
                "name" => policy.name = self.name(value),
                "allow" => {
                    let placed = self.rules(value, &RULE_KEYS, &mut policy.allow);
                    self.faults.extend(narrowing::check(&placed, cwd));
                }
                "startup" => {
                    let placed = self.rules(value, &CONDITION_KEYS, &mut policy.startup);
                    self.faults.extend(narrowing::check(&placed, cwd));
                }
                "deny" => drop(self.rules(value, &RULE_KEYS, &mut policy.deny)),
                "audit" => drop(self.rules(value, &CONDITION_KEYS, &mut policy.audit)),
                "taint" => drop(self.rules(value, &CONDITION_KEYS, &mut policy.taint)),
                "functions" => self.functions(value, &mut policy, cwd),
                _ => policy.capabilities = Some(self.capabilities(value)),
            }
        }
        policy
    }

    fn functions(&mut self, section: &Node, policy: &mut Policy, cwd: Option<&Path>) {
        let functions = match &section.value {
            Value::Map(functions) => &functions[..],
            Value::Null => &[],
            _ => {
                let help = r#"write each as `NAME: {fs: ["/etc/key:R"]}`"#;
                return self.faults.push(section.fault("functions should be here", help));
            }
        };
        for (key, value) in functions {
            let mut rules = Rules::default();
            let placed = self.rules(value, &["fs"], &mut rules);
            self.faults.extend(narrowing::check(&placed, cwd));
            match key.word(self.text).filter(|name| !name.is_empty()) {
                Some(_) if rules.is_empty() => {}
                Some(name) => drop(policy.functions.insert(name.into(), rules.fs)),
                None => {
                    self.faults.push(key.fault("this cannot name a function", "put it in quotes"))
                }
            }
        }
    }

    fn name(&mut self, node: &Node) -> Option<String> {
        let name = node.word(self.text).filter(|name| is_policy_name(name));
        if name.is_none() {
            let help = "use up to 63 letters, digits, `-`, `_` and `.`";
            self.faults.push(node.fault("this cannot be the name of a policy", help));
        }
        name.map(str::to_owned)
    }

    fn capabilities(&mut self, list: &Node) -> Capabilities {
        let mut capabilities = Capabilities::default();
        for item in list.items().iter().filter(|item| !matches!(item.value, Value::Null)) {
            if let Err(fault) = capabilities.add(item.scalar().unwrap_or_default()) {
                self.faults.push(item.fault(fault.message, fault.help));
            }
        }
        capabilities
    }

    /// Reads a section into `rules`, and returns its file rules with their places.
    fn rules(
        &mut self,
        section: &Node,
        keys: &[&str],
        rules: &mut Rules,
    ) -> Vec<(FileRule, Range<usize>)> {
        fn bare<R>(placed: Vec<(R, Range<usize>)>) -> Vec<R> {
            placed.into_iter().map(|(rule, _)| rule).collect()
        }
        let mut files = Vec::new();
        for (name, _, list) in section.entries(keys, &mut self.faults) {
            match name {
                "fs" => files = self.list(list, false),
                "net" => rules.net = bare(self.list(list, false)),
                "dev" => rules.dev = bare(self.list(list, true)),
                _ => rules.ipc = bare(self.list(list, false)),
            }
        }
        rules.fs = bare(files.clone());
        files
    }

    fn list<R: Rule>(&mut self, list: &Node, null_is_a_word: bool) -> Vec<(R, Range<usize>)> {
        let mut rules = Vec::new();
        for item in list.items() {
            let written = self.text.get(item.span.clone()).unwrap_or_default();
            let value = match &item.value {
                Value::Scalar(value) => value,
                // YAML takes the device `null`, unquoted, for nothing.
                Value::Null if null_is_a_word && written.eq_ignore_ascii_case("null") => written,
                Value::Null => continue,
                Value::List(_) | Value::Map(_) => {
                    let help = r#"put each rule in quotes, such as "/data:ro""#;
                    self.faults.push(item.fault("a rule should be here", help));
                    continue;
                }
            };
            // With escapes or folded lines the value is not in the text, and all of it is marked.
            let start = written.find(value).map(|at| item.span.start + at);
            let place = |span: Range<usize>| {
                start.map_or(item.span.clone(), |start| start + span.start..start + span.end)
            };
            for rule in parse_list(value) {
                match rule {
                    Ok((rule, span)) => rules.push((rule, place(span))),
                    Err(fault) => self.faults.push(Fault { span: place(fault.span), ..fault }),
                }
            }
        }
        rules
    }
}
