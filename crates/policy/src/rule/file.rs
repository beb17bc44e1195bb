//! File rules, written as `PATH:FLAG,FLAG`.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::syntax::{Rule, SpannedText, name_of, quoted_path_end};
use crate::diagnostic::{ParseError, is_unprintable, quoted};
use crate::path::{self, MAX_PATH_BYTES, Segment};
use crate::rights::{GROUP_FLAGS, Rights, SINGLE_FLAGS};

/// A file rule as the user wrote it, before its path is resolved in a container.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRule {
    /// Whether the path may be missing, which a leading `?` indicates.
    pub optional: bool,
    /// The path or pattern that the rule matches.
    pub path: RulePath,
    /// The flags, which add or remove rights from left to right.
    pub flags: Vec<Flag>,
}

/// The path of a file rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RulePath {
    /// A single path, in which no character has a special meaning.
    Literal(String),
    /// A pattern with `*`, `?` or `**`.
    Glob(String),
}

/// One flag of a file rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flag {
    rights: Rights,
    removes: bool,
}

static FLAGS: LazyLock<Vec<(&str, Rights)>> =
    LazyLock::new(|| SINGLE_FLAGS.into_iter().chain(GROUP_FLAGS).collect());

impl FileRule {
    /// The name of every flag, single or group.
    pub fn flag_names() -> impl Iterator<Item = &'static str> {
        FLAGS.iter().map(|(name, _)| *name)
    }

    /// The rights that result from applying the flags. Some of them apply only to a directory.
    pub fn rights(&self) -> Rights {
        self.flags.iter().fold(Rights::empty(), |rights, flag| {
            if flag.removes { rights - flag.rights } else { rights | flag.rights }
        })
    }

    /// Whether the rule can match a file that does not exist when the task starts.
    pub fn may_match_later(&self) -> bool {
        self.optional || matches!(self.path, RulePath::Glob(_))
    }

    /// Whether a `-FLAG` removes exactly `right`, and no later flag adds it again.
    pub fn removes(&self, right: Rights) -> bool {
        !self.rights().contains(right)
            && self.flags.iter().any(|flag| flag.removes && flag.rights == right)
    }

    /// The first flag of the rule that has a meaning only on a directory.
    pub fn directory_only_flag(&self) -> Option<Flag> {
        let misplaced = |flag: &&Flag| !flag.removes && !flag.rights.intersects(Rights::ON_FILE);
        self.flags.iter().find(misplaced).copied()
    }

    /// The rule that grants exactly `rights` on `path`. `rights` must not be empty.
    pub fn new(path: RulePath, rights: Rights, optional: bool) -> Self {
        let flags = rights.to_string();
        let flags = SpannedText::new(&flags).items().filter_map(|flag| parse_flag(flag).ok());
        Self { optional, path, flags: flags.collect() }
    }

    /// The text of the rule that grants exactly `rights` on the literal `path`.
    pub fn text_for(path: &Path, rights: Rights) -> String {
        format!("{}:{rights}", RulePath::of(path))
    }
}

impl RulePath {
    /// The rule path that matches `path` literally.
    pub fn of(path: &Path) -> Self {
        Self::Literal(path.to_string_lossy().into_owned())
    }

    /// Parses a path that is not followed by flags.
    pub fn parse(text: SpannedText<'_>) -> Result<Self, ParseError> {
        parse_path(text)
    }

    /// The path without quotes.
    pub fn as_path(&self) -> &Path {
        let (Self::Literal(text) | Self::Glob(text)) = self;
        Path::new(text)
    }

    /// The absolute form of the path, for a process with the working directory `cwd`.
    pub fn absolute(&self, cwd: &Path) -> PathBuf {
        path::absolute(cwd, self.as_path())
    }

    /// The components of the absolute path. Components that come from `cwd` are always literal,
    /// even if they contain `*` or `?`.
    pub fn segments(&self, cwd: &Path) -> Vec<Segment> {
        let absolute = self.absolute(cwd);
        let from_rule = path::absolute(Path::new("/"), self.as_path()).iter().count() - 1;
        let from_cwd = absolute.iter().count() - 1 - from_rule;
        let names = absolute.iter().skip(1).enumerate();
        let literal = matches!(self, Self::Literal(_));
        names
            .map(|(index, name)| Segment::new(&name.to_string_lossy(), literal || index < from_cwd))
            .collect()
    }
}

impl Rule for FileRule {
    fn parse(rule: SpannedText<'_>) -> Result<Self, ParseError> {
        if is_comment(rule.text) {
            let help = "in YAML, write the rules as a list, and put comments between its items";
            return Err(rule.error("a value cannot contain a comment", help));
        }
        let from = quoted_path_end(rule.text).unwrap_or(0);
        let Some(colon) = rule.text[from..].rfind(':') else {
            let help = format!("write `PATH:FLAGS`, such as `{}:ro`", rule.text);
            return Err(rule.error(format!("`{}` has no flags", rule.text), help));
        };
        let (path, flags) = rule.split_around(from + colon);
        let optional = path.text.starts_with('?');
        let parsed = Self {
            optional,
            path: parse_path(path.skip(usize::from(optional)))?,
            flags: flags.items().map(parse_flag).collect::<Result<_, _>>()?,
        };
        if parsed.rights().is_empty() {
            let help = "add a flag, such as `ro`; flags apply from left to right";
            return Err(rule.error(format!("the flags of `{}` leave no rights", rule.text), help));
        }
        Ok(parsed)
    }
}

const SEPARATOR_HELP: &str =
    "put `;` between rules; if this really is one path, put it in double quotes";

fn is_comment(text: &str) -> bool {
    text.strip_prefix('#').is_some_and(|rest| rest.starts_with([' ', '\t', '/', '?']))
}

fn parse_path(path: SpannedText<'_>) -> Result<RulePath, ParseError> {
    let parsed = if path.text.starts_with('"') {
        RulePath::Literal(serde_json::from_str(path.text).map_err(|_| {
            let help = r#"write it as in JSON, such as `"/a;b":R`, and put `;` between rules"#;
            path.error(format!("`{}` is not one quoted path", path.text), help)
        })?)
    } else if let Some(comma) = comma_between_rules(path.text) {
        return Err(path
            .slice(comma..comma + 1)
            .error("a comma does not end a rule", SEPARATOR_HELP));
    } else if has_space_between_rules(path.text) {
        return Err(path.error(
            "a space does not end a rule, nor does a line that YAML folds",
            SEPARATOR_HELP,
        ));
    } else if path.text.contains(['*', '?']) {
        RulePath::Glob(path.text.into())
    } else {
        RulePath::Literal(path.text.into())
    };
    let (RulePath::Literal(text) | RulePath::Glob(text)) = &parsed;
    if text.is_empty() {
        return Err(path.error("the path is missing", "write `PATH:FLAGS`, such as `/data:ro`"));
    }
    if text.len() > MAX_PATH_BYTES {
        let message = format!("the path is longer than {MAX_PATH_BYTES} bytes");
        return Err(path.slice(0..0).error(message, "put `;` between rules"));
    }
    if text.contains('\0') {
        return Err(path.error("a path cannot contain a NUL character", "remove it"));
    }
    Ok(parsed)
}

/// Finds a comma that was meant to separate two rules.
///
/// The text `/a:R,/b:R` is split at its last colon, so this function sees the path `/a:R,/b`.
fn comma_between_rules(path: &str) -> Option<usize> {
    path.match_indices(':').find_map(|(colon, _)| {
        let after = &path[colon + 1..];
        let flags = &after[..after.find(['/', ':']).unwrap_or(after.len())];
        let first = flags[..flags.find(',')?].trim();
        is_flag(first).then_some(colon + 1 + flags.rfind(',')?)
    })
}

/// Whether `path` looks like `/a:R /b`, in which a space was meant to separate two rules.
fn has_space_between_rules(path: &str) -> bool {
    let words = path
        .split(':')
        .skip(1)
        .filter_map(|part| part.trim_start().split_once(char::is_whitespace));
    words.map(|(first, _)| first).any(is_flag)
}

fn is_flag(word: &str) -> bool {
    FLAGS.iter().any(|(name, _)| name.eq_ignore_ascii_case(word))
}

fn parse_flag(flag: SpannedText<'_>) -> Result<Flag, ParseError> {
    let removes = flag.text.starts_with('-');
    let name = flag.skip(usize::from(removes));
    if name.text == "RW" {
        let help = "write `R,W` to read and write files, or `rw` to make and remove them too";
        return Err(name.error("`RW` could mean `R,W` or `rw`", help));
    }
    if name.text.contains('/') {
        let message = format!("`{}` is a path, where a flag should be", name.text);
        return Err(name.error(message, "put `;` between rules, and give each its flags"));
    }
    let rights = name.keyword("flag", &FLAGS)?;
    Ok(Flag { rights, removes })
}

impl fmt::Display for Flag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = if self.removes { "-" } else { "" };
        write!(f, "{sign}{}", name_of(&FLAGS, &self.rights))
    }
}

impl fmt::Display for RulePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let special = |c| is_unprintable(c) || "*?;:\"".contains(c);
        match self {
            Self::Literal(text)
                if text.contains(special) || text.trim() != text || is_comment(text) =>
            {
                f.write_str(&quoted(text))
            }
            Self::Literal(text) | Self::Glob(text) => f.write_str(text),
        }
    }
}

impl fmt::Display for FileRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let flags: Vec<_> = self.flags.iter().map(Flag::to_string).collect();
        let mark = if self.optional { "?" } else { "" };
        write!(f, "{mark}{}:{}", self.path, flags.join(","))
    }
}
