//! Other tools' policies, as ours.
//!
//! No conversion grants more than its source in silence. What has no equal is left out and listed,
//! and where our nearest rule differs from the source's, a note says how.

mod bpfcontain;
mod dmng;
mod landlockconfig;

pub use dmng::write as write_dmng;

use crate::diagnostic::Source;
use crate::document::Format;
use crate::document::tree::{Node, Value};
use crate::rule::{Fault, FileRule, Rule, RulePath, Text, is_policy_name};
use crate::{Diagnostic, Diagnostics, Policy, Rights, limits};

/// A tool whose policies can be converted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Tool {
    Dmng,
    BpfContain,
    LandlockConfig,
}

/// The outcome of a conversion.
#[derive(Debug, Clone)]
pub struct Converted {
    /// All that has an equal.
    pub policy: Policy,
    /// What has none, each at its place in the source.
    pub left_out: Vec<Diagnostic>,
    /// How the policy differs from its source otherwise.
    pub notes: Vec<&'static str>,
}

/// Converts `text`, which errors call `name`. Of a file with several policies, `pick` names one.
pub fn convert(
    tool: Tool,
    name: &str,
    text: &str,
    format: Format,
    pick: Option<&str>,
) -> Result<Converted, Diagnostics> {
    limits::check_size(name, text.len())?;
    let mut reader = Reader::default();
    match (Node::parse(text, format), tool) {
        (Err(fault), _) => reader.faults.push(fault),
        (Ok(root), _) if matches!(root.value, Value::Null) => {
            reader.faults.push(Fault::new(0..0, "the file is empty", "name the policy's file"));
        }
        (Ok(root), Tool::Dmng) => dmng::read(&mut reader, &root, pick),
        (Ok(root), Tool::BpfContain) => bpfcontain::read(&mut reader, &root),
        (Ok(root), Tool::LandlockConfig) => landlockconfig::read(&mut reader, &root),
    }
    let Reader { mut policy, faults, unequal, notes } = reader;
    for rules in [&mut policy.allow, &mut policy.deny, &mut policy.startup, &mut policy.taint] {
        rules.tidy();
    }
    let source = Source::new(name, text);
    let placed = |mut faults: Vec<Fault>| {
        faults.sort_by_key(|fault| fault.span.start);
        faults.dedup();
        faults.into_iter().map(|fault| fault.within(&source)).collect()
    };
    Diagnostics::or(placed(faults), Converted { policy, left_out: placed(unequal), notes })
}

#[derive(Default)]
struct Reader {
    policy: Policy,
    /// What is wrong in the source.
    faults: Vec<Fault>,
    unequal: Vec<Fault>,
    notes: Vec<&'static str>,
}

type Entries<'a> = Vec<(&'a str, &'a Node, &'a Node)>;

/// The value under any of `keys`.
fn field<'a>(entries: &Entries<'a>, keys: &[&str]) -> Option<&'a Node> {
    entries.iter().find(|(name, ..)| keys.contains(name)).map(|(_, _, value)| *value)
}

/// The items of a list that may be missing or empty.
fn items(list: Option<&Node>) -> &[Node] {
    list.filter(|list| !matches!(list.value, Value::Null)).map_or(&[], Node::items)
}

impl Reader {
    fn no_equal(&mut self, node: &Node, what: &str, why: &str) {
        self.unequal.push(node.fault(format!("{what} has no equal"), why));
    }

    fn note(&mut self, note: &'static str) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn require<'a>(
        &mut self,
        table: &Node,
        entries: &Entries<'a>,
        keys: &[&str],
    ) -> Option<&'a Node> {
        let found = field(entries, keys);
        if found.is_none() {
            self.faults.push(table.fault(format!("`{}` is missing", keys[0]), "add it"));
        }
        found
    }

    fn text<'a>(&mut self, node: &'a Node) -> Option<&'a str> {
        if node.scalar().is_none() {
            self.faults.push(node.fault("text should be here", "put it in quotes"));
        }
        node.scalar()
    }

    fn keyword<T: Copy>(&mut self, node: &Node, what: &str, table: &[(&str, T)]) -> Option<T> {
        let found = Text::new(self.text(node)?).keyword(what, table);
        found.map_err(|fault| self.faults.push(node.fault(fault.message, fault.help))).ok()
    }

    /// The rule `text`, which stands for `node`.
    fn rule<R: Rule>(&mut self, node: &Node, text: &str) -> Option<R> {
        let parsed = R::parse(Text::new(text));
        parsed.map_err(|fault| self.faults.push(node.fault(fault.message, "correct it"))).ok()
    }

    /// `None` if there is no right, or if no rule can name `path`.
    fn file_rule(
        &mut self,
        node: &Node,
        path: RulePath,
        rights: Rights,
        optional: bool,
    ) -> Option<FileRule> {
        let text = FileRule::new(path, Some(rights).filter(|own| !own.is_empty())?, optional);
        let text = text.to_string();
        if crate::rule::parse_list::<FileRule>(&text).len() > 1 {
            self.no_equal(node, "a pattern with `;` or a line end", "write `?` in its place");
            return None;
        }
        self.rule(node, &text)
    }

    fn name(&mut self, node: &Node) {
        let Some(name) = self.text(node) else { return };
        match is_policy_name(name) {
            true => self.policy.name = Some(name.into()),
            false => self
                .note("the name is left out: ours has up to 63 letters, digits, `-`, `_` and `.`"),
        }
    }
}
