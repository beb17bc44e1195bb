//! The rule grammar. Every rule prints as text that parses back to it.

mod dev;
mod file;
mod host;
mod ipc;
mod net;

use std::fmt;
use std::ops::Range;

pub use dev::{DevAccess, DevKind, DevNumbers, DevRule, DevTarget};
pub use file::{FileRule, Flag, RulePath};
pub use host::HostName;
pub use ipc::{IpcKind, IpcRule};
pub use net::{Action, Address, NetRule, Protocol};

pub use crate::diagnostic::Fault;
use crate::diagnostic::suggest;

/// A kind of rule.
pub trait Rule: Sized + fmt::Display {
    /// Parses one rule.
    fn parse(text: Text<'_>) -> Result<Self, Fault>;
}

/// Parses the rules of a value, each with its place in it.
pub fn parse_list<R: Rule>(value: &str) -> Vec<Result<(R, Range<usize>), Fault>> {
    Text::new(value).rules().map(|item| R::parse(item).map(|rule| (rule, item.span()))).collect()
}

/// Part of a value, without the spaces around it, that knows its place in the whole.
#[derive(Debug, Clone, Copy)]
pub struct Text<'a> {
    text: &'a str,
    start: usize,
}

impl<'a> Text<'a> {
    /// All of `text`.
    pub fn new(text: &'a str) -> Self {
        Self { text, start: 0 }.from(0)
    }

    fn is_empty(self) -> bool {
        self.text.is_empty()
    }

    fn span(self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    fn slice(self, range: Range<usize>) -> Self {
        let part = &self.text[range.clone()];
        // `$(cat FILE)` brings a byte order mark along.
        let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
        let rest = part.trim_start_matches(is_blank);
        Self {
            text: rest.trim_end_matches(is_blank),
            start: self.start + range.start + (part.len() - rest.len()),
        }
    }

    fn from(self, start: usize) -> Self {
        self.slice(start..self.text.len())
    }

    /// What is on either side of the one-byte separator at `at`.
    fn around(self, at: usize) -> (Self, Self) {
        (self.slice(0..at), self.from(at + 1))
    }

    /// The first word, and the rest.
    fn word(self) -> (Self, Self) {
        let end = self.text.find(char::is_whitespace).unwrap_or(self.text.len());
        (self.slice(0..end), self.from(end))
    }

    /// The parts between semicolons and line ends, less the empty ones.
    pub(crate) fn rules(self) -> impl Iterator<Item = Self> {
        let mut rest = self;
        let parts = std::iter::from_fn(move || {
            let whole = Some(rest).filter(|rest| !rest.is_empty())?.text;
            let from = file::quoted_end(whole).unwrap_or(0);
            let end = whole[from..].find([';', '\n', '\r']).map_or(whole.len(), |end| from + end);
            let item = rest.slice(0..end);
            rest = rest.from((end + 1).min(whole.len()));
            Some(item)
        });
        parts.filter(|item| !item.is_empty())
    }

    /// The parts between commas, less the empty ones.
    fn items(self) -> impl Iterator<Item = Self> {
        let mut start = 0;
        let parts = self.text.split(',').map(move |part| {
            let item = self.slice(start..start + part.len());
            start += part.len() + 1;
            item
        });
        parts.filter(|item| !item.is_empty())
    }

    pub(crate) fn fault(self, message: impl Into<String>, help: impl Into<String>) -> Fault {
        Fault::new(self.span(), message, help)
    }

    /// The value that `table` gives this word, in any letter case.
    pub(crate) fn keyword<T: Copy>(self, what: &str, table: &[(&str, T)]) -> Result<T, Fault> {
        let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(self.text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let message = match self.text {
                "" => format!("the {what} is missing"),
                word => format!("unknown {what} `{word}`"),
            };
            self.fault(message, suggest(self.text, table.iter().map(|(name, _)| *name)))
        })
    }

    /// Digits alone: `str::parse` would take a sign too.
    pub(crate) fn number<T: std::str::FromStr>(self) -> Option<T> {
        let digits = self.text.bytes().all(|byte| byte.is_ascii_digit());
        self.text.parse().ok().filter(|_| digits)
    }
}

/// The word that `table` has for `value`.
fn name_of<T: PartialEq>(table: &[(&'static str, T)], value: &T) -> &'static str {
    let entry = table.iter().find(|(_, known)| known == value);
    entry.map_or("?", |(name, _)| name)
}

/// Whether `name` can name a policy: letters, digits, `-`, `_` and `.`, a letter or digit first.
pub(crate) fn is_policy_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}
