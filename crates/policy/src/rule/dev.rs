//! Device rules, written as `null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR [r|w|rw]`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::syntax::{Rule, SpannedText, name_of};
use crate::Rights;
use crate::diagnostic::ParseError;

/// A device rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DevRule {
    /// The devices that the rule matches.
    pub target: DevTarget,
    /// The access modes that the rule matches.
    pub access: DevAccess,
}

/// The devices that a rule matches.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DevTarget {
    /// `/dev/null`, `/dev/zero` and `/dev/full`.
    Null,
    /// `/dev/random` and `/dev/urandom`.
    Random,
    /// `/dev/tty`, `/dev/console`, `/dev/ptmx` and the pseudo-terminals.
    Terminal,
    /// Devices that are identified by their major and minor numbers.
    Numbered(DevNumbers),
}

/// Whether a device is a character device or a block device.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DevKind {
    Char,
    Block,
}

/// A device type with major and minor numbers. `None` stands for `*`, which matches any number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct DevNumbers {
    pub kind: DevKind,
    pub major: Option<u32>,
    pub minor: Option<u32>,
}

/// How a device is opened.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DevAccess {
    Read,
    Write,
    Both,
}

const fn all_devices(kind: DevKind) -> DevTarget {
    DevTarget::Numbered(DevNumbers { kind, major: None, minor: None })
}

const TARGETS: [(&str, DevTarget); 5] = [
    ("null", DevTarget::Null),
    ("random", DevTarget::Random),
    ("terminal", DevTarget::Terminal),
    ("c", all_devices(DevKind::Char)),
    ("b", all_devices(DevKind::Block)),
];
const ACCESSES: [(&str, DevAccess); 3] =
    [("r", DevAccess::Read), ("w", DevAccess::Write), ("rw", DevAccess::Both)];

impl DevTarget {
    /// The numbers that Linux gives these devices.
    pub fn numbers(self) -> Vec<DevNumbers> {
        let char = |major, minor| DevNumbers { kind: DevKind::Char, major: Some(major), minor };
        match self {
            Self::Null => [3, 5, 7].map(|minor| char(1, Some(minor))).into(),
            Self::Random => [8, 9].map(|minor| char(1, Some(minor))).into(),
            Self::Terminal => {
                let fixed = (0..=2).map(|minor| char(5, Some(minor)));
                fixed.chain((136..=143).map(|major| char(major, None))).collect()
            }
            Self::Numbered(numbers) => vec![numbers],
        }
    }

    /// Whether the target includes the device with these numbers.
    pub fn includes(self, kind: DevKind, major: u32, minor: u32) -> bool {
        self.numbers().iter().any(|numbers| {
            numbers.kind == kind
                && numbers.major.is_none_or(|number| number == major)
                && numbers.minor.is_none_or(|number| number == minor)
        })
    }
}

impl DevAccess {
    /// The file rights that are needed to open a device in this mode.
    pub fn rights(self) -> Rights {
        match self {
            Self::Read => Rights::READ,
            Self::Write => Rights::W,
            Self::Both => Rights::READ | Rights::W,
        }
    }
}

impl DevRule {
    /// The operations that the rule matches, as `wasmlsm explain` shows them.
    pub fn describe(&self) -> String {
        let verbs = match self.access {
            DevAccess::Read => "read",
            DevAccess::Write => "write",
            DevAccess::Both => "read,write",
        };
        verbs.into()
    }
}

impl Rule for DevRule {
    fn parse(rule: SpannedText<'_>) -> Result<Self, ParseError> {
        let (target, mut rest) = rule.split_word();
        let mut target = target.keyword("device", &TARGETS)?;
        if let DevTarget::Numbered(numbers) = &mut target {
            let pair = rest;
            let (major, minor);
            if let Some(colon) = pair.text.find(':') {
                let after;
                (major, after) = pair.split_around(colon);
                (minor, rest) = after.split_word();
            } else {
                (major, rest) = pair.split_word();
                minor = if major.text == "*" { major } else { rest.slice(0..0) };
            }
            numbers.major = parse_number(major, 1 << 12, pair)?;
            numbers.minor = parse_number(minor, 1 << 20, pair)?;
        }
        let access = match rest.text {
            "" => DevAccess::Both,
            _ => rest.keyword("device access", &ACCESSES)?,
        };
        Ok(Self { target, access })
    }
}

fn parse_number(
    number: SpannedText<'_>,
    limit: u32,
    pair: SpannedText<'_>,
) -> Result<Option<u32>, ParseError> {
    match number.number() {
        _ if number.text == "*" => Ok(None),
        Some(number) if number < limit => Ok(Some(number)),
        _ => Err(pair.error(
            format!("`{}` is not a device number", pair.text),
            "write `MAJOR:MINOR` as `ls -l` shows them, such as `c 10:200` or `b 8:*`",
        )),
    }
}

impl fmt::Display for DevRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let DevTarget::Numbered(DevNumbers { kind, major, minor }) = self.target {
            let show = |number: Option<u32>| number.map_or("*".into(), |n| n.to_string());
            write!(f, "{} {}:{}", name_of(&TARGETS, &all_devices(kind)), show(major), show(minor))?;
        } else {
            f.write_str(name_of(&TARGETS, &self.target))?;
        }
        match self.access {
            DevAccess::Both => Ok(()),
            access => write!(f, " {}", name_of(&ACCESSES, &access)),
        }
    }
}
