//! The ways in which learning a policy can fail.

/// The reason why no policy could be learned.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Folding cannot reduce the policy to the requested number of rules.
    #[error(
        "{least} rules are the fewest there can be without folding into /, /proc, /sys, /dev or a \
         secret volume, or making a path both writable and executable; allow more than {most}"
    )]
    TooMany {
        /// The number of rules that remained after folding.
        least: usize,
        /// The maximum number of rules.
        most: usize,
    },
    /// The events name more files or addresses than a policy can list. The field says which of the
    /// two.
    #[error(
        "the task used more {0} than a policy can list; write a wider rule for them by hand, and pass it to `--merge`"
    )]
    Endless(&'static str),
    /// The rules, or the name of a container, exceed Kubernetes's limits for annotations.
    #[error(
        "a pod's annotations may have 256 KiB and keys of 63 characters, and these do not fit; use `--format sandbox-policy`, or `--max-rules`"
    )]
    TooLargeForAnnotations,
    /// Kubernetes or the shim would refuse this name of a `SandboxPolicy` or of its namespace.
    #[error(
        "`{0}` cannot name a SandboxPolicy or its namespace; use up to 63 lower-case letters, digits, `-` and `.`, other than `none` and `container`"
    )]
    InvalidName(String),
}
