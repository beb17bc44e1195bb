//! The state and the helpers that all converters share.

use crate::document::tree::{Node, Value};
use crate::rule::{FileRule, ParseError, Rule, RulePath, SpannedText, is_policy_name};
use crate::{Policy, Rights};

/// The state of one conversion: the policy so far, and what must be reported to the user.
#[derive(Default)]
pub(super) struct Reader {
    pub policy: Policy,
    /// The errors in the source, which fail the conversion.
    pub errors: Vec<ParseError>,
    /// The parts of the source that have no equivalent.
    pub unsupported: Vec<ParseError>,
    pub notes: Vec<&'static str>,
}

/// The entries of a map, each as key name, key node and value node.
pub(super) type Entries<'a> = Vec<(&'a str, &'a Node, &'a Node)>;

/// The value of the first entry whose key is one of `keys`.
pub(super) fn field<'a>(entries: &Entries<'a>, keys: &[&str]) -> Option<&'a Node> {
    entries.iter().find(|(name, ..)| keys.contains(name)).map(|(_, _, value)| *value)
}

/// The items of a list that may be missing or empty.
pub(super) fn items(list: Option<&Node>) -> &[Node] {
    list.filter(|list| !matches!(list.value, Value::Null)).map_or(&[], Node::items)
}

impl Reader {
    /// Reports that `what`, at `node`, is left out of the converted policy.
    pub fn leave_out(&mut self, node: &Node, what: &str, help: &str) {
        self.unsupported.push(node.error(format!("{what} has no equivalent in wasmlsm"), help));
    }

    pub fn note(&mut self, note: &'static str) {
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Like [`field`], but reports an error at `table` if the entry is missing.
    pub fn require<'a>(
        &mut self,
        table: &Node,
        entries: &Entries<'a>,
        keys: &[&str],
    ) -> Option<&'a Node> {
        let found = field(entries, keys);
        if found.is_none() {
            self.errors.push(table.error(format!("`{}` is missing", keys[0]), "add it"));
        }
        found
    }

    pub fn text<'a>(&mut self, node: &'a Node) -> Option<&'a str> {
        if node.scalar().is_none() {
            self.errors.push(node.error("expected a string", "put it in quotes"));
        }
        node.scalar()
    }

    pub fn keyword<T: Copy>(&mut self, node: &Node, what: &str, table: &[(&str, T)]) -> Option<T> {
        let found = SpannedText::new(self.text(node)?).keyword(what, table);
        found.map_err(|error| self.errors.push(node.error(error.message, error.help))).ok()
    }

    /// Parses `text`, which is the wasmlsm rule that was generated for `node`. An error points at
    /// `node`.
    pub fn rule<R: Rule>(&mut self, node: &Node, text: &str) -> Option<R> {
        let parsed = R::parse(SpannedText::new(text));
        parsed.map_err(|error| self.errors.push(node.error(error.message, "correct it"))).ok()
    }

    /// Builds a file rule. Returns `None` if `rights` is empty, or if no rule can express `path`.
    pub fn file_rule(
        &mut self,
        node: &Node,
        path: RulePath,
        rights: Rights,
        optional: bool,
    ) -> Option<FileRule> {
        let text = FileRule::new(path, Some(rights).filter(|rights| !rights.is_empty())?, optional);
        let text = text.to_string();
        if crate::rule::parse_list::<FileRule>(&text).len() > 1 {
            self.leave_out(node, "a pattern with `;` or a line end", "write `?` in its place");
            return None;
        }
        self.rule(node, &text)
    }

    pub fn name(&mut self, node: &Node) {
        let Some(name) = self.text(node) else { return };
        match is_policy_name(name) {
            true => self.policy.name = Some(name.into()),
            false => self
                .note("the name is left out: a policy name has up to 63 letters, digits, `-`, `_` and `.`"),
        }
    }
}
