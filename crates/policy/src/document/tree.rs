//! YAML, JSON and TOML as one tree whose nodes know their place in the text.

use std::fmt;
use std::ops::Range;

use serde::de::{self, Deserialize, Deserializer};
use serde_saphyr::{Location, SnippetMode, Spanned};
use toml::de::{DeTable, DeValue};

use super::Format;
use crate::diagnostic::suggest;
use crate::limits;
use crate::rule::Fault;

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
    pub fn parse(text: &str, format: Format) -> Result<Self, Fault> {
        match format {
            Format::Yaml => serde_saphyr::from_str_with_options(text, bounds()).map_err(|error| {
                let mut options =
                    serde_saphyr::RenderOptions::new(&serde_saphyr::UserMessageFormatter);
                options.snippets = SnippetMode::Off;
                let message = error.render_with_options(options);
                let message = message.split(" at line ").next().unwrap_or_default();
                let help = if message.contains("too large") {
                    format!("nest at most {} deep, and have at most {} values, with each alias counted in full", limits::DEPTH, limits::NODES)
                } else {
                    "a document is YAML or JSON; indent with spaces, and put rules in quotes".into()
                };
                Fault::new(error.location().map_or(0..0, |own| place_in(text, own)), message, help)
            }),
            Format::Toml => match DeTable::parse(text) {
                Ok(table) => Ok(Self::from_toml(table.span(), DeValue::Table(table.into_inner()))),
                Err(error) => {
                    let span = error.span().unwrap_or(0..0);
                    let help = match error.message().contains("recursion") {
                        true => format!("nest at most {} deep", limits::DEPTH),
                        false => "a `.toml` file must be TOML".into(),
                    };
                    Err(Fault::new(span, error.message(), help))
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
            DeValue::Boolean(truth) => Value::Scalar(truth.to_string()),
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

    pub fn fault(&self, message: impl Into<String>, help: impl Into<String>) -> Fault {
        Fault::new(self.span.clone(), message, help)
    }

    pub fn scalar(&self) -> Option<&str> {
        match &self.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    /// The same, but a bare word is as `text` has it: YAML makes `false` of `no`, and `7` of `007`.
    pub fn word<'a>(&'a self, text: &'a str) -> Option<&'a str> {
        let is_bare = |own: &&str| {
            !own.is_empty() && own.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        self.scalar().map(|value| text.get(self.span.clone()).filter(is_bare).unwrap_or(value))
    }

    /// The entries of a map whose keys are in `known`. Any other key is a fault.
    pub fn entries(&self, known: &[&str], faults: &mut Vec<Fault>) -> Vec<(&str, &Node, &Node)> {
        let entries = match &self.value {
            Value::Map(entries) => &entries[..],
            Value::Null => &[],
            _ => {
                let help = format!("the keys here are: {}", known.join(", "));
                faults.push(self.fault("keys and values should be here", help));
                &[]
            }
        };
        let mut found = Vec::new();
        for (key, value) in entries {
            match key.scalar().unwrap_or_default() {
                name if known.contains(&name) => found.push((name, key, value)),
                name => {
                    faults.push(key.fault(
                        format!("unknown key `{name}`"),
                        suggest(name, known.iter().copied()),
                    ))
                }
            }
        }
        found
    }

    /// The items of a list. Anything else stands for a list of itself.
    pub fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }
}

fn bounds() -> serde_saphyr::Options {
    serde_saphyr::options! {
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: limits::DEPTH,
            max_nodes: limits::NODES,
            max_total_scalar_bytes: 2 * limits::SIZE,
        },
    }
}

fn span_of(location: Location) -> Range<usize> {
    let span = location.span();
    let bytes = |count: Option<u64>| count.and_then(|n| usize::try_from(n).ok()).unwrap_or(0);
    let start = bytes(span.byte_offset());
    start..start + bytes(span.byte_len())
}

/// An error of syntax has only a line and a column.
fn place_in(text: &str, location: Location) -> Range<usize> {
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
