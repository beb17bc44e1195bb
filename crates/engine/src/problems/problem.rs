//! One reason why a module cannot run, and the wording of such reasons.

use std::fmt;

use serde::{Deserialize, Serialize};
use wasmlsm_policy::printable;

/// The most bytes of [`Problem::summary`]. It becomes the error of a Create call.
const MAX_SUMMARY_LENGTH: usize = 8 << 10;
/// The most bytes of an invalid module's cause, which may quote a whole line of the text format.
const MAX_CAUSE_LENGTH: usize = 500;

/// One reason why a module or a component cannot run here.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    /// What sort of problem this is.
    pub kind: ProblemKind,
    /// The imports or the proposal that the problem is about, as the module spells them.
    pub names: Vec<String>,
    /// What is wrong. It is safe to print.
    pub message: String,
    /// What to do about it.
    pub help: String,
}

/// The sorts of [`Problem`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ProblemKind {
    /// The file is not WebAssembly, whichever proposals are on.
    Invalid,
    /// The module uses a proposal that is off.
    Proposal,
    /// wasmlsm has nothing under the name of an import.
    MissingImport,
    /// An import is from a version of WASI that wasmlsm does not have.
    ImportVersion,
    /// wasmlsm has an import under that name, but with another type.
    ImportType,
    /// The file cannot run for some other reason, though it may be valid.
    Unsupported,
}

impl Problem {
    pub(crate) fn new(kind: ProblemKind, message: impl AsRef<str>, help: &str) -> Self {
        Self { kind, names: Vec::new(), message: printable(message.as_ref()), help: help.into() }
    }

    pub(super) fn invalid(cause: &str) -> Self {
        let cause = &cause[..cause.floor_char_boundary(MAX_CAUSE_LENGTH)];
        let message = format!("it is not valid WebAssembly ({cause})");
        Self::new(ProblemKind::Invalid, message, "build or copy it again")
    }

    /// Makes one problem of all the `missing` imports that have the same remedy. Each item is a
    /// kind, a remedy and the import's name.
    pub(super) fn group_missing(missing: Vec<(ProblemKind, &str, String)>) -> Vec<Self> {
        let mut groups: Vec<(ProblemKind, &str, Vec<String>)> = Vec::new();
        for (kind, help, name) in missing {
            match groups.iter_mut().find(|group| (group.0, group.1) == (kind, help)) {
                Some((.., names)) => names.push(name),
                None => groups.push((kind, help, vec![name])),
            }
        }
        let describe = |(kind, help, mut names): (_, _, Vec<String>)| {
            names.sort();
            names.dedup();
            let plural = if names.len() == 1 { "" } else { "s" };
            let version = if kind == ProblemKind::ImportVersion { " in that version" } else { "" };
            let message = format!(
                "unknown import{plural}: `{}`, which wasmlsm does not provide{version}",
                names.join("`, `")
            );
            Self { names, ..Self::new(kind, message, help) }
        };
        groups.into_iter().map(describe).collect()
    }

    pub(super) fn wrong_type(name: String, cause: &str) -> Self {
        let message = format!("the import `{name}` has the wrong type ({cause})");
        let help = "build it with bindings for the released version of that interface";
        Self { names: vec![name], ..Self::new(ProblemKind::ImportType, message, help) }
    }

    /// Joins `problems` into one line. Only a very long line is cut short.
    pub fn summary(problems: &[Self]) -> String {
        let mut line = problems.iter().map(Self::to_string).collect::<Vec<_>>().join(". Also: ");
        if line.len() > MAX_SUMMARY_LENGTH {
            line.truncate(line.floor_char_boundary(MAX_SUMMARY_LENGTH));
            line.push_str("... (`wasmlsm check FILE` lists the rest)");
        }
        line
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.message, self.help)
    }
}

/// Formats `error` and its causes as one line.
pub(crate) fn one_line(error: &dyn fmt::Display) -> String {
    format!("{error:#}").split_whitespace().collect::<Vec<_>>().join(" ")
}
