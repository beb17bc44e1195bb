//! Parses and writes policy documents in YAML, JSON or TOML. `policies/schema.json` describes their
//! structure.

mod comments;
mod encoding;
mod format;
pub(crate) mod tree;
mod write;

use std::ops::Range;
use std::path::Path;

pub use comments::keep_comments;
pub use encoding::decode;
pub use format::Format;
use tree::{Node, Value};
pub use write::{Style, write};

use crate::diagnostic::Source;
use crate::rule::{FileRule, ParseError, Rule, is_policy_name, parse_list};
use crate::{Capabilities, Diagnostics, Policy, Rules, limits, misleading_allows};

/// The top-level keys of a document.
pub const KEYS: [&str; 9] =
    ["version", "name", "allow", "deny", "audit", "startup", "taint", "functions", "capabilities"];
/// The keys under `allow` and `deny`.
pub const RULE_KEYS: [&str; 4] = ["fs", "net", "dev", "ipc"];
/// The keys under `audit`, `startup` and `taint`.
pub const CONDITION_KEYS: [&str; 2] = ["fs", "net"];

/// Parses the policy document `text`. Errors refer to the document as `name`.
///
/// `cwd` is the directory that relative paths start from, if it is already known.
pub fn parse(
    name: &str,
    text: &str,
    format: Format,
    cwd: Option<&Path>,
) -> Result<Policy, Diagnostics> {
    limits::check_size(name, text.len())?;
    let text = text.trim_start_matches('\u{feff}');
    let mut parser = Parser { text, errors: Vec::new() };
    let policy = match Node::parse(text, format) {
        Ok(root) => parser.policy(&root, cwd),
        Err(error) => {
            parser.errors.push(error);
            Policy::default()
        }
    };
    parser.errors.extend(limits::rule_count_error(&policy));
    parser.errors.sort_by_key(|error| error.span.start);
    let source = Source::new(name, text);
    let errors = parser.errors.into_iter().map(|error| error.within(&source));
    Diagnostics::into_result(errors.collect(), policy)
}

/// Builds a policy from the tree of a document, and collects the errors instead of stopping at the
/// first.
struct Parser<'a> {
    text: &'a str,
    errors: Vec<ParseError>,
}

impl Parser<'_> {
    fn policy(&mut self, root: &Node, cwd: Option<&Path>) -> Policy {
        let mut policy = Policy::default();
        // An empty document is most likely a mistake such as `policy-inline=$(cat missing.yaml)`.
        if matches!(root.value, Value::Null) || self.text.trim().is_empty() {
            let help = "write `version: 1` alone for a policy that allows nothing";
            self.errors.push(ParseError::new(0..0, "the document is empty", help));
        }
        for (name, _, value) in root.entries(&KEYS, &mut self.errors) {
            match name {
                "version" if value.scalar() == Some("1") => {}
                "version" => self.errors.push(value.error(
                    "this version of wasmlsm reads documents of version 1 only",
                    "write `1`, or upgrade wasmlsm",
                )),
                "name" => policy.name = self.name(value),
                "allow" => {
                    let spanned_rules = self.rules(value, &RULE_KEYS, &mut policy.allow);
                    self.errors.extend(misleading_allows::check(&spanned_rules, cwd));
                }
                "startup" => {
                    let spanned_rules = self.rules(value, &CONDITION_KEYS, &mut policy.startup);
                    self.errors.extend(misleading_allows::check(&spanned_rules, cwd));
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
                return self.errors.push(section.error("expected a map of function names", help));
            }
        };
        for (key, value) in functions {
            let mut rules = Rules::default();
            let spanned_rules = self.rules(value, &["fs"], &mut rules);
            self.errors.extend(misleading_allows::check(&spanned_rules, cwd));
            match key.word(self.text).filter(|name| !name.is_empty()) {
                Some(_) if rules.is_empty() => {}
                Some(name) => drop(policy.functions.insert(name.into(), rules.fs)),
                None => self
                    .errors
                    .push(key.error("this is not a valid function name", "put it in quotes")),
            }
        }
    }

    fn name(&mut self, node: &Node) -> Option<String> {
        let name = node.word(self.text).filter(|name| is_policy_name(name));
        if name.is_none() {
            let help = "use up to 63 letters, digits, `-`, `_` and `.`";
            self.errors.push(node.error("this is not a valid policy name", help));
        }
        name.map(str::to_owned)
    }

    fn capabilities(&mut self, list: &Node) -> Capabilities {
        let mut capabilities = Capabilities::default();
        for item in list.items().iter().filter(|item| !matches!(item.value, Value::Null)) {
            if let Err(error) = capabilities.add(item.scalar().unwrap_or_default()) {
                self.errors.push(item.error(error.message, error.help));
            }
        }
        capabilities
    }

    /// Reads a section into `rules`, and returns its file rules with their byte ranges.
    fn rules(
        &mut self,
        section: &Node,
        keys: &[&str],
        rules: &mut Rules,
    ) -> Vec<(FileRule, Range<usize>)> {
        fn without_spans<R>(spanned_rules: Vec<(R, Range<usize>)>) -> Vec<R> {
            spanned_rules.into_iter().map(|(rule, _)| rule).collect()
        }
        let mut files = Vec::new();
        for (name, _, list) in section.entries(keys, &mut self.errors) {
            match name {
                "fs" => files = self.list(list, false),
                "net" => rules.net = without_spans(self.list(list, false)),
                "dev" => rules.dev = without_spans(self.list(list, true)),
                _ => rules.ipc = without_spans(self.list(list, false)),
            }
        }
        rules.fs = without_spans(files.clone());
        files
    }

    fn list<R: Rule>(&mut self, list: &Node, null_is_device_name: bool) -> Vec<(R, Range<usize>)> {
        let mut rules = Vec::new();
        for item in list.items() {
            let written = self.text.get(item.span.clone()).unwrap_or_default();
            let value = match &item.value {
                Value::Scalar(value) => value,
                // YAML parses the unquoted device name `null` as a null value.
                Value::Null if null_is_device_name && written.eq_ignore_ascii_case("null") => {
                    written
                }
                Value::Null => continue,
                Value::List(_) | Value::Map(_) => {
                    let help = r#"put each rule in quotes, such as "/data:ro""#;
                    self.errors.push(item.error("expected a rule", help));
                    continue;
                }
            };
            // A value with escapes or folded lines does not appear verbatim in the text. An error
            // then points at the whole item.
            let start = written.find(value).map(|offset| item.span.start + offset);
            let document_span = |span: Range<usize>| {
                start.map_or(item.span.clone(), |start| start + span.start..start + span.end)
            };
            for rule in parse_list(value) {
                match rule {
                    Ok((rule, span)) => rules.push((rule, document_span(span))),
                    Err(error) => {
                        self.errors.push(ParseError { span: document_span(error.span), ..error })
                    }
                }
            }
        }
        rules
    }
}
