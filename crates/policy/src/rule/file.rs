//! `PATH:FLAG,FLAG`

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::{Deserialize, Serialize};

use super::{Fault, Rule, Text, name_of};
use crate::diagnostic::{is_unprintable, quoted};
use crate::limits;
use crate::path::{self, Segment};
use crate::rights::{GROUPS, Rights, SINGLES};

/// A file rule, as it was written.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileRule {
    /// Whether the path may be missing.
    pub optional: bool,
    /// What the rule is about.
    pub path: RulePath,
    /// Applied from left to right.
    pub flags: Vec<Flag>,
}

/// The path of a file rule.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum RulePath {
    /// One name, in which no character is special.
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
    LazyLock::new(|| SINGLES.into_iter().chain(GROUPS).collect());

impl FileRule {
    /// The rights that the flags come to on a folder.
    pub fn rights(&self) -> Rights {
        self.flags.iter().fold(Rights::empty(), |rights, flag| {
            if flag.removes { rights - flag.rights } else { rights | flag.rights }
        })
    }

    /// Whether the rule can name a file that does not exist when the task starts.
    pub fn may_match_later(&self) -> bool {
        self.optional || matches!(self.path, RulePath::Glob(_))
    }

    /// Whether a `-FLAG` takes exactly `right` away for good.
    pub fn removes(&self, right: Rights) -> bool {
        !self.rights().contains(right)
            && self.flags.iter().any(|flag| flag.removes && flag.rights == right)
    }

    /// A flag that this rule names and that means nothing on a file.
    pub fn folder_only_flag(&self) -> Option<Flag> {
        let misplaced = |flag: &&Flag| !flag.removes && !flag.rights.intersects(Rights::ON_FILE);
        self.flags.iter().find(misplaced).copied()
    }

    /// The rule that gives exactly `rights`, which must not be empty, on `path`.
    pub fn new(path: RulePath, rights: Rights, optional: bool) -> Self {
        let flags = rights.to_string();
        let flags = Text::new(&flags).items().filter_map(|flag| parse_flag(flag).ok());
        Self { optional, path, flags: flags.collect() }
    }

    /// The text of the rule that gives exactly `rights` on exactly `path`.
    pub fn text_for(path: &Path, rights: Rights) -> String {
        format!("{}:{rights}", RulePath::of(path))
    }
}

impl RulePath {
    /// The rule path that names `path` and nothing else.
    pub fn of(path: &Path) -> Self {
        Self::Literal(path.to_string_lossy().into_owned())
    }

    /// Parses a path alone.
    pub fn parse(text: Text<'_>) -> Result<Self, Fault> {
        parse_path(text)
    }

    /// The path without quotes.
    pub fn as_path(&self) -> &Path {
        let (Self::Literal(text) | Self::Glob(text)) = self;
        Path::new(text)
    }

    /// The absolute path that a process with the working directory `cwd` means.
    pub fn absolute(&self, cwd: &Path) -> PathBuf {
        path::absolute(cwd, self.as_path())
    }

    /// The names from `/` down. Those that come from `cwd` are never patterns.
    pub fn segments(&self, cwd: &Path) -> Vec<Segment> {
        let absolute = self.absolute(cwd);
        let own = path::absolute(Path::new("/"), self.as_path()).iter().count() - 1;
        let from_cwd = absolute.iter().count() - 1 - own;
        let names = absolute.iter().skip(1).enumerate();
        let literal = matches!(self, Self::Literal(_));
        names
            .map(|(at, name)| Segment::new(&name.to_string_lossy(), literal || at < from_cwd))
            .collect()
    }
}

/// Where the quoted path at the start of a rule ends, if it has one.
pub(super) fn quoted_end(rule: &str) -> Option<usize> {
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

impl Rule for FileRule {
    fn parse(rule: Text<'_>) -> Result<Self, Fault> {
        if is_comment(rule.text) {
            let help = "in YAML, write the rules as a list, and put comments between its items";
            return Err(rule.fault("a value cannot hold a comment", help));
        }
        let from = quoted_end(rule.text).unwrap_or(0);
        let Some(colon) = rule.text[from..].rfind(':') else {
            let help = format!("write `PATH:FLAGS`, such as `{}:ro`", rule.text);
            return Err(rule.fault(format!("`{}` has no flags", rule.text), help));
        };
        let (path, flags) = rule.around(from + colon);
        let optional = path.text.starts_with('?');
        let parsed = Self {
            optional,
            path: parse_path(path.from(usize::from(optional)))?,
            flags: flags.items().map(parse_flag).collect::<Result<_, _>>()?,
        };
        if parsed.rights().is_empty() {
            let help = "add a flag, such as `ro`; flags apply from left to right";
            return Err(rule.fault(format!("`{}` comes to no right", rule.text), help));
        }
        Ok(parsed)
    }
}

const APART: &str = "put `;` between rules, or double quotes around a path that has this name";

fn is_comment(text: &str) -> bool {
    text.strip_prefix('#').is_some_and(|rest| rest.starts_with([' ', '\t', '/', '?']))
}

fn parse_path(path: Text<'_>) -> Result<RulePath, Fault> {
    let parsed = if path.text.starts_with('"') {
        RulePath::Literal(serde_json::from_str(path.text).map_err(|_| {
            let help = r#"write it as in JSON, such as `"/a;b":R`, and put `;` between rules"#;
            path.fault(format!("`{}` is not one quoted path", path.text), help)
        })?)
    } else if let Some(comma) = comma_between_rules(path.text) {
        return Err(path.slice(comma..comma + 1).fault("a comma does not end a rule", APART));
    } else if has_space_between_rules(path.text) {
        return Err(
            path.fault("a space does not end a rule, nor does a line that YAML folds", APART)
        );
    } else if path.text.contains(['*', '?']) {
        RulePath::Glob(path.text.into())
    } else {
        RulePath::Literal(path.text.into())
    };
    let (RulePath::Literal(text) | RulePath::Glob(text)) = &parsed;
    if text.is_empty() {
        return Err(path.fault("the path is missing", "write `PATH:FLAGS`, such as `/data:ro`"));
    }
    if text.len() > limits::PATH {
        let message = format!("no path has over {} bytes", limits::PATH);
        return Err(path.slice(0..0).fault(message, "put `;` between rules"));
    }
    if text.contains('\0') {
        return Err(path.fault("no path can hold a NUL character", "remove it"));
    }
    Ok(parsed)
}

/// The comma in `/a:R,/b`, which is what is left of `/a:R,/b:R` once its flags are split off.
fn comma_between_rules(path: &str) -> Option<usize> {
    path.match_indices(':').find_map(|(colon, _)| {
        let after = &path[colon + 1..];
        let flags = &after[..after.find(['/', ':']).unwrap_or(after.len())];
        let first = flags[..flags.find(',')?].trim();
        is_flag(first).then_some(colon + 1 + flags.rfind(',')?)
    })
}

/// Whether `path` is like `/a:R /b`.
fn has_space_between_rules(path: &str) -> bool {
    let words =
        path.split(':').skip(1).filter_map(|own| own.trim_start().split_once(char::is_whitespace));
    words.map(|(first, _)| first).any(is_flag)
}

fn is_flag(word: &str) -> bool {
    FLAGS.iter().any(|(name, _)| name.eq_ignore_ascii_case(word))
}

fn parse_flag(flag: Text<'_>) -> Result<Flag, Fault> {
    let removes = flag.text.starts_with('-');
    let name = flag.from(usize::from(removes));
    if name.text == "RW" {
        let help = "write `R,W` to read and write files, or `rw` to make and remove them too";
        return Err(name.fault("`RW` could mean `R,W` or `rw`", help));
    }
    if name.text.contains('/') {
        let message = format!("`{}` is a path, where a flag should be", name.text);
        return Err(name.fault(message, "put `;` between rules, and give each its flags"));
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
