//! Validates and matches the host names in network rules.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A host name or a `*.domain` pattern, in lower case and without a trailing dot.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostName(String);

impl HostName {
    /// Normalizes a host name that a guest asks for. Returns `None` if it is not a valid host name.
    pub fn new(name: &str) -> Option<Self> {
        let name = name.strip_suffix('.').unwrap_or(name).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..=63).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers treat `127.1` and `0x7f000001` as IP addresses, so these must not pass as host
        // names.
        let last = name.rsplit('.').next().unwrap_or_default();
        let is_number = last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        (name.len() <= 253 && name.split('.').all(is_label) && !is_number).then_some(Self(name))
    }

    /// Parses the host name or `*.domain` pattern of a rule.
    pub fn pattern(text: &str) -> Option<Self> {
        match text.strip_prefix("*.") {
            Some(domain) => Self::new(domain).map(|domain| Self(format!("*.{domain}"))),
            None => Self::new(text),
        }
    }

    /// Whether this pattern matches every host name that `other` matches.
    pub fn covers(&self, other: &Self) -> bool {
        self == other || self.0.strip_prefix('*').is_some_and(|suffix| other.0.ends_with(suffix))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
