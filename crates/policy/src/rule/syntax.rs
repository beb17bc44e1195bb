//! The syntax that all kinds of rule share: lists of rules, words, keywords and numbers.

use std::fmt;
use std::ops::Range;

use crate::diagnostic::{ParseError, suggest};

/// A kind of rule that can be parsed from text and printed again.
pub trait Rule: Sized + fmt::Display {
    /// Parses one rule.
    fn parse(text: SpannedText<'_>) -> Result<Self, ParseError>;
}

/// Parses the rules in `value`, which are separated by semicolons or line breaks. Each rule comes
/// with its byte range in `value`.
pub fn parse_list<R: Rule>(value: &str) -> Vec<Result<(R, Range<usize>), ParseError>> {
    SpannedText::new(value)
        .rules()
        .map(|item| R::parse(item).map(|rule| (rule, item.span())))
        .collect()
}

/// A part of an input, with surrounding whitespace trimmed. It remembers its offset in the input,
/// so that an error can point at it.
#[derive(Debug, Clone, Copy)]
pub struct SpannedText<'a> {
    pub(super) text: &'a str,
    start: usize,
}

impl<'a> SpannedText<'a> {
    /// Wraps a whole input.
    pub fn new(text: &'a str) -> Self {
        Self { text, start: 0 }.skip(0)
    }

    pub(crate) fn as_str(self) -> &'a str {
        self.text
    }

    pub(super) fn is_empty(self) -> bool {
        self.text.is_empty()
    }

    fn span(self) -> Range<usize> {
        self.start..self.start + self.text.len()
    }

    /// The part in the byte range `range`, trimmed.
    pub(super) fn slice(self, range: Range<usize>) -> Self {
        let part = &self.text[range.clone()];
        // A byte order mark counts as whitespace, because `$(cat FILE)` copies it into an
        // annotation.
        let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
        let rest = part.trim_start_matches(is_blank);
        Self {
            text: rest.trim_end_matches(is_blank),
            start: self.start + range.start + (part.len() - rest.len()),
        }
    }

    /// The part from the byte offset `start` to the end.
    pub(super) fn skip(self, start: usize) -> Self {
        self.slice(start..self.text.len())
    }

    /// The parts before and after the one-byte separator at the offset `separator`.
    pub(super) fn split_around(self, separator: usize) -> (Self, Self) {
        (self.slice(0..separator), self.skip(separator + 1))
    }

    /// Splits off the first word, and returns it with the rest.
    pub(super) fn split_word(self) -> (Self, Self) {
        let end = self.text.find(char::is_whitespace).unwrap_or(self.text.len());
        (self.slice(0..end), self.skip(end))
    }

    /// Splits at semicolons and line breaks outside a quoted path, and drops empty parts.
    pub(crate) fn rules(self) -> impl Iterator<Item = Self> {
        let mut rest = self;
        let parts = std::iter::from_fn(move || {
            let whole = Some(rest).filter(|rest| !rest.is_empty())?.text;
            let from = quoted_path_end(whole).unwrap_or(0);
            let end = whole[from..].find([';', '\n', '\r']).map_or(whole.len(), |end| from + end);
            let item = rest.slice(0..end);
            rest = rest.skip((end + 1).min(whole.len()));
            Some(item)
        });
        parts.filter(|item| !item.is_empty())
    }

    /// Splits at commas, and drops empty parts.
    pub(super) fn items(self) -> impl Iterator<Item = Self> {
        let mut start = 0;
        let parts = self.text.split(',').map(move |part| {
            let item = self.slice(start..start + part.len());
            start += part.len() + 1;
            item
        });
        parts.filter(|item| !item.is_empty())
    }

    /// An error that points at this text.
    pub(crate) fn error(self, message: impl Into<String>, help: impl Into<String>) -> ParseError {
        ParseError::new(self.span(), message, help)
    }

    /// Looks this word up in `table`, ignoring case. `what` names the kind of word in the error.
    pub(crate) fn keyword<T: Copy>(self, what: &str, table: &[(&str, T)]) -> Result<T, ParseError> {
        let found = table.iter().find(|(name, _)| name.eq_ignore_ascii_case(self.text));
        found.map(|(_, value)| *value).ok_or_else(|| {
            let message = match self.text {
                "" => format!("the {what} is missing"),
                word => format!("unknown {what} `{word}`"),
            };
            self.error(message, suggest(self.text, table.iter().map(|(name, _)| *name)))
        })
    }

    /// Parses a number that consists only of digits. `str::parse` alone would also accept a sign.
    pub(crate) fn number<T: std::str::FromStr>(self) -> Option<T> {
        let digits = self.text.bytes().all(|byte| byte.is_ascii_digit());
        self.text.parse().ok().filter(|_| digits)
    }
}

/// The keyword for `value` in `table`.
pub(super) fn name_of<T: PartialEq>(table: &[(&'static str, T)], value: &T) -> &'static str {
    let entry = table.iter().find(|(_, known)| known == value);
    entry.map_or("?", |(name, _)| name)
}

/// Whether `name` is a valid policy name: up to 63 letters, digits, `-`, `_` and `.`, starting with
/// a letter or digit.
pub(crate) fn is_policy_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// If `rule` starts with a quoted path, the offset just after the closing quote.
pub(super) fn quoted_path_end(rule: &str) -> Option<usize> {
    let path = rule.strip_prefix('?').unwrap_or(rule).trim_start();
    let inside = path.strip_prefix('"')?;
    let mut escaped = false;
    let length = inside.find(|c| {
        let closes = c == '"' && !escaped;
        escaped = c == '\\' && !escaped;
        closes
    })?;
    Some(rule.len() - inside.len() + length + 1)
}
