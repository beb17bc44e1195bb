//! Host names in network rules.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A name, or `*.domain`, in lower case and with no dot at the end.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostName(String);

impl HostName {
    /// The name that a guest asks for, unless no host could be called that.
    pub fn new(name: &str) -> Option<Self> {
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers take `127.1` and `0x7f000001` for addresses.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        (name.len() <= 253 && name.split('.').all(is_label) && !is_number).then_some(Self(name))
    }

    /// A name or `*.domain`, as a rule has it.
    pub(super) fn pattern(text: &str) -> Option<Self> {
        match text.strip_prefix("*.") {
            Some(domain) => Self::new(domain).map(|domain| Self(format!("*.{domain}"))),
            None => Self::new(text),
        }
    }

    /// Whether every name that `other` stands for is one that this stands for.
    pub fn covers(&self, other: &Self) -> bool {
        self == other || self.0.strip_prefix('*').is_some_and(|suffix| other.0.ends_with(suffix))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
