//! One syntax tree for YAML, JSON and TOML, in which each node has its byte range in the text.

use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer};
use serde_saphyr::{Location, SnippetMode, Spanned};
use toml::de::{DeTable, DeValue};

use super::format::Format;
use crate::diagnostic::suggest;
use crate::limits;
use crate::rule::ParseError;

#[derive(Debug)]
pub(crate) struct Node {
    pub span: Range<usize>,
    pub value: Value,
}

#[derive(Debug)]
pub(crate) enum Value {
    Null,
    /// A string, or a number or a boolean as text.
    Scalar(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Node {
    pub fn parse(text: &str, format: Format) -> Result<Self, ParseError> {
        match format {
            Format::Yaml => serde_saphyr::from_str_with_options(text, yaml_options()).map_err(|error| {
                let mut options =
                    serde_saphyr::RenderOptions::new(&serde_saphyr::UserMessageFormatter);
                options.snippets = SnippetMode::Off;
                let message = error.render_with_options(options);
                let message = message.split(" at line ").next().unwrap_or_default();
                let help = if message.contains("too large") {
                    format!("nest at most {} deep, and have at most {} values, with each alias counted in full", limits::MAX_DEPTH, limits::MAX_NODES)
                } else {
                    "a document is YAML or JSON; indent with spaces, and put rules in quotes".into()
                };
                ParseError::new(error.location().map_or(0..0, |location| span_in(text, location)), message, help)
            }),
            Format::Toml => match DeTable::parse(text) {
                Ok(table) => Ok(Self::from_toml(table.span(), DeValue::Table(table.into_inner()))),
                Err(error) => {
                    let span = error.span().unwrap_or(0..0);
                    let help = match error.message().contains("recursion") {
                        true => format!("nest at most {} deep", limits::MAX_DEPTH),
                        false => "a `.toml` file must be TOML".into(),
                    };
                    Err(ParseError::new(span, error.message(), help))
                }
            },
        }
    }

    fn from_toml(span: Range<usize>, value: DeValue<'_>) -> Self {
        let node =
            |value: toml::Spanned<DeValue>| Self::from_toml(value.span(), value.into_inner());
        let value = match value {
            DeValue::String(text) => Value::Scalar(text.into_owned()),
            DeValue::Integer(number) => Value::Scalar(number.to_string()),
            DeValue::Float(number) => Value::Scalar(number.to_string()),
            DeValue::Boolean(boolean) => Value::Scalar(boolean.to_string()),
            DeValue::Datetime(time) => Value::Scalar(time.to_string()),
            DeValue::Array(items) => Value::List(items.into_iter().map(node).collect()),
            DeValue::Table(table) => {
                let entries = table.into_iter().map(|(key, value)| {
                    (Self::from_toml(key.span(), DeValue::String(key.into_inner())), node(value))
                });
                Value::Map(entries.collect())
            }
        };
        Self { span, value }
    }

    pub fn error(&self, message: impl Into<String>, help: impl Into<String>) -> ParseError {
        ParseError::new(self.span.clone(), message, help)
    }

    pub fn scalar(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    /// Like [`Self::scalar`], but returns an unquoted word exactly as `text` spells it. YAML would
    /// turn `no` into `false`, and `007` into `7`.
    pub fn word<'a>(&'a self, text: &'a str) -> Option<&'a str> {
        let is_bare = |word: &&str| {
            !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        self.scalar().map(|value| text.get(self.span.clone()).filter(is_bare).unwrap_or(value))
    }

    /// The entries of a map whose keys are in `known`, each as key name, key node and value node.
    /// Any other key adds an error.
    pub fn entries(
        &self,
        known: &[&str],
        errors: &mut Vec<ParseError>,
    ) -> Vec<(&str, &Node, &Node)> {
        let entries = match &self.value {
            Value::Map(entries) => &entries[..],
            Value::Null => &[],
            _ => {
                let help = format!("the keys here are: {}", known.join(", "));
                errors.push(self.error("expected keys and values", help));
                &[]
            }
        };
        let mut found = Vec::new();
        for (key, value) in entries {
            match key.scalar().unwrap_or_default() {
                name if known.contains(&name) => found.push((name, key, value)),
                name => {
                    errors.push(key.error(
                        format!("unknown key `{name}`"),
                        suggest(name, known.iter().copied()),
                    ))
                }
            }
        }
        found
    }

    /// The items of a list. Any other node is treated as a list with that one item.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }
}

/// Options that bound the memory and time that a hostile YAML document can use.
fn yaml_options() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: limits::MAX_DEPTH,
            max_nodes: limits::MAX_NODES,
            max_total_scalar_bytes: 2 * limits::MAX_BYTES,
        },
    }
}

fn span_of(location: Location) -> Range<usize> {
    let span = location.span();
    let bytes = |count: Option<u64>| count.and_then(|n| usize::try_from(n).ok()).unwrap_or(0);
    let start = bytes(span.byte_offset());
    start..start + bytes(span.byte_len())
}

/// The byte range of `location` in `text`. A syntax error has only a line and a column, from which
/// the offset is computed.
fn span_in(text: &str, location: Location) -> Range<usize> {
    if location.span().byte_offset().is_some() {
        return span_of(location);
    }
    let before = |count: u64| usize::try_from(count.saturating_sub(1)).unwrap_or_default();
    let line: usize = text.split_inclusive('\n').take(before(location.line())).map(str::len).sum();
    let column = text[line..].chars().take(before(location.column())).map(char::len_utf8);
    let start = line + column.sum::<usize>();
    start..start
}

impl<'de> Deserialize<'de> for Node {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Spanned { value, defined, .. } = Spanned::deserialize(deserializer)?;
        Ok(Self { span: span_of(defined), value })
    }
}

impl<'de> Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ValueVisitor)
    }
}

struct ValueVisitor;

macro_rules! as_text {
    ($($visit:ident($type:ty)),*) => {$(
        fn $visit<E: de::Error>(self, value: $type) -> Result<Value, E> {
            Ok(Value::Scalar(value.to_string()))
        }
    )*};
}

impl<'de> de::Visitor<'de> for ValueVisitor {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text, a list, or keys and values")
    }

    as_text!(visit_str(&str), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let items = std::iter::from_fn(|| list.next_element().transpose());
        items.collect::<Result<_, _>>().map(Value::List)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Value::Map)
    }
}
