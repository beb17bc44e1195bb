//! `null|random|terminal|c MAJOR:MINOR|b MAJOR:MINOR [r|w|rw]`

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Fault, Rule, Text, name_of};
use crate::Rights;

/// A device rule.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DevRule {
    /// Which devices.
    pub target: DevTarget,
    /// Which ways of opening them.
    pub access: DevAccess,
}

/// The devices that a rule is about.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum DevTarget {
    /// `/dev/null`, `/dev/zero` and `/dev/full`.
    Null,
    /// `/dev/random` and `/dev/urandom`.
    Random,
    /// `/dev/tty`, `/dev/console`, `/dev/ptmx` and the pseudo-terminals.
    Terminal,
    /// Devices by number.
    Numbered(DevNumbers),
}

/// Character or block.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum DevKind {
    Char,
    Block,
}

/// Device numbers; `None` is `*`.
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

const fn all(kind: DevKind) -> DevTarget {
    DevTarget::Numbered(DevNumbers { kind, major: None, minor: None })
}

const TARGETS: [(&str, DevTarget); 5] = [
    ("null", DevTarget::Null),
    ("random", DevTarget::Random),
    ("terminal", DevTarget::Terminal),
    ("c", all(DevKind::Char)),
    ("b", all(DevKind::Block)),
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

    /// Whether the device with these numbers is one of them.
    pub fn includes(self, kind: DevKind, major: u32, minor: u32) -> bool {
        self.numbers().iter().any(|own| {
            own.kind == kind
                && own.major.is_none_or(|own| own == major)
                && own.minor.is_none_or(|own| own == minor)
        })
    }
}

impl DevAccess {
    /// The file rights that opening a device this way takes.
    pub fn rights(self) -> Rights {
        match self {
            Self::Read => Rights::READ,
            Self::Write => Rights::W,
            Self::Both => Rights::READ | Rights::W,
        }
    }
}

impl DevRule {
    /// What the rule is about, in words.
    pub fn meaning(&self) -> String {
        let verbs = match self.access {
            DevAccess::Read => "read",
            DevAccess::Write => "write",
            DevAccess::Both => "read,write",
        };
        verbs.into()
    }
}

impl Rule for DevRule {
    fn parse(rule: Text<'_>) -> Result<Self, Fault> {
        let (target, mut rest) = rule.word();
        let mut target = target.keyword("device", &TARGETS)?;
        if let DevTarget::Numbered(numbers) = &mut target {
            let both = rest;
            let (major, minor);
            if let Some(colon) = both.text.find(':') {
                let after;
                (major, after) = both.around(colon);
                (minor, rest) = after.word();
            } else {
                (major, rest) = both.word();
                minor = if major.text == "*" { major } else { rest.slice(0..0) };
            }
            numbers.major = parse_number(major, 1 << 12, both)?;
            numbers.minor = parse_number(minor, 1 << 20, both)?;
        }
        let access = match rest.text {
            "" => DevAccess::Both,
            _ => rest.keyword("device access", &ACCESSES)?,
        };
        Ok(Self { target, access })
    }
}

fn parse_number(number: Text<'_>, limit: u32, both: Text<'_>) -> Result<Option<u32>, Fault> {
    match number.number() {
        _ if number.text == "*" => Ok(None),
        Some(number) if number < limit => Ok(Some(number)),
        _ => Err(both.fault(
            format!("`{}` is not a device number", both.text),
            "write `MAJOR:MINOR` as `ls -l` shows them, such as `c 10:200` or `b 8:*`",
        )),
    }
}

impl fmt::Display for DevRule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let DevTarget::Numbered(DevNumbers { kind, major, minor }) = self.target {
            let show = |number: Option<u32>| number.map_or("*".into(), |n| n.to_string());
            write!(f, "{} {}:{}", name_of(&TARGETS, &all(kind)), show(major), show(minor))?;
        } else {
            f.write_str(name_of(&TARGETS, &self.target))?;
        }
        match self.access {
            DevAccess::Both => Ok(()),
            access => write!(f, " {}", name_of(&ACCESSES, &access)),
        }
    }
}
