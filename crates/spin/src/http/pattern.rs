//! Matches a request's path against one route, and ranks the routes that match.
//!
//! Spin ignores the slashes at both ends of a path, and lets a dot end a parameter, as in
//! `/:name.json`. Other routers do neither, so this is not left to a library.

use std::cmp::Ordering;

use anyhow::{Result, bail, ensure};

#[derive(Debug, PartialEq, Eq)]
enum Part {
    /// Literal text, including a dot that follows it.
    Text(String),
    Parameter(String),
    Wildcard,
    Slash,
    Dot,
}

/// A parsed route, such as `/users/:id/...`.
#[derive(Debug)]
pub(super) struct Pattern(Vec<Part>);

/// The parts of a path that a [`Pattern`] has matched. Nothing in them is percent-decoded.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Captures<'a> {
    /// The name and the value of each parameter.
    pub parameters: Vec<(&'a str, &'a str)>,
    /// What the wildcard has matched, with its leading slash.
    pub path_info: String,
}

impl Part {
    fn specificity(&self) -> u8 {
        match self {
            Self::Text(_) | Self::Slash | Self::Dot => 2,
            Self::Parameter(_) => 1,
            Self::Wildcard => 0,
        }
    }
}

impl Pattern {
    /// Parses `route`, which starts with a slash or is empty.
    pub fn parse(route: &str) -> Result<Self> {
        let route = route.strip_suffix("/...").map_or(route.into(), |prefix| format!("{prefix}/*"));
        let mut parts = Vec::new();
        for piece in route.trim_matches('/').split_inclusive(['/', '.']) {
            let word = piece.trim_end_matches(['/', '.']);
            ensure!(
                !word.starts_with('*') || piece == "*",
                "a wildcard must be the last part of a route, and has no name; end it with `/...`"
            );
            match (word, word.strip_prefix(':')) {
                ("", _) => {}
                ("*", _) => parts.push(Part::Wildcard),
                (_, Some("")) => bail!("a parameter has no name; write it as `:name`"),
                (_, Some(name)) => parts.push(Part::Parameter(name.into())),
                (text, None) => parts.push(Part::Text(text.into())),
            }
            match (&piece[word.len()..], parts.last_mut()) {
                (".", Some(Part::Text(text))) => text.push('.'),
                (".", _) => parts.push(Part::Dot),
                ("", _) | (_, Some(Part::Slash)) => {}
                _ => parts.push(Part::Slash),
            }
        }
        Ok(Self(parts))
    }

    pub fn matches<'a>(&'a self, path: &'a str) -> Option<Captures<'a>> {
        let (mut rest, mut captures) = (path.trim_matches('/'), Captures::default());
        for (index, part) in self.0.iter().enumerate() {
            let next = self.0.get(index + 1);
            rest = match part {
                Part::Text(text) => rest.strip_prefix(text)?,
                Part::Dot => rest.strip_prefix('.')?,
                // `/a/...` matches `/a` too.
                Part::Slash if rest.is_empty() && next == Some(&Part::Wildcard) => rest,
                Part::Slash => rest.strip_prefix('/')?,
                Part::Parameter(_) if rest.is_empty() => return None,
                Part::Parameter(name) => {
                    let ends: &[char] = if next == Some(&Part::Dot) { &['/', '.'] } else { &['/'] };
                    let (value, rest) = rest.split_at(rest.find(ends).unwrap_or(rest.len()));
                    captures.parameters.push((name, value));
                    rest
                }
                Part::Wildcard => {
                    let start = if rest.is_empty() { "" } else { "/" };
                    let end = if path.ends_with('/') { "/" } else { "" };
                    captures.path_info = format!("{start}{rest}{end}");
                    ""
                }
            };
        }
        rest.is_empty().then_some(captures)
    }

    /// Whether this route wins over `other` for a path that both match. The first difference from
    /// the left decides. Without one, the route with more dots wins, and then the shorter one.
    pub fn is_more_specific_than(&self, other: &Self) -> bool {
        let dots = |pattern: &Self| pattern.0.iter().filter(|part| **part == Part::Dot).count();
        (self.0.iter().zip(&other.0))
            .map(|(part, other)| part.specificity().cmp(&other.specificity()))
            .fold(Ordering::Equal, Ordering::then)
            .then(dots(self).cmp(&dots(other)))
            .then(other.0.len().cmp(&self.0.len()))
            .is_gt()
    }
}
