//! The syntaxes in which a policy document can be read.

use std::path::Path;

/// The syntax of a document.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// YAML, which includes JSON.
    Yaml,
    /// TOML.
    Toml,
}

impl Format {
    /// The format that the extension of `path` implies. The default is YAML.
    pub fn of(path: &Path) -> Self {
        match path.extension() {
            Some(extension) if extension.eq_ignore_ascii_case("toml") => Self::Toml,
            _ => Self::Yaml,
        }
    }
}
