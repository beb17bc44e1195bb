//! Finds the allow rules that let a task read a secret which they do not name.
//!
//! Create asks about the paths that it has resolved in the container. `wasmlsm check` has only a
//! manifest, and asks about the rules as they are written. Both give the same warning.

use std::path::{Path, PathBuf};

use crate::edit::PatternIndex;
use crate::path::{Segment, UNKNOWN_CWD, may_overlap};
use crate::rule::{FileRule, RulePath};
use crate::{Policy, Rights};

/// The directories in which Docker, Compose and Kubernetes put secrets by default.
pub const SECRET_DIRECTORIES: [&str; 2] = ["/run/secrets", "/var/run/secrets"];

/// The warning that the rule `item`, which is in backticks, covers the secret at `secret`.
pub fn warning(item: &str, secret: &Path) -> String {
    let secret = RulePath::of(secret);
    format!("{item} includes the secret volume {secret}; `fs-deny={secret}:*` leaves it out")
}

/// Whether the part of `rule` before its first wildcard is at or beneath `secret`. The author of
/// such a rule means the secret, and needs no warning.
pub fn is_named_by(rule: &FileRule, cwd: &Path, secret: &Path) -> bool {
    let segments = rule.path.segments(cwd);
    let mut segments = segments.iter();
    let mut names = secret.iter().skip(1);
    names.all(|name| matches!(segments.next(), Some(Segment::Name(literal)) if name == &**literal))
}

/// `path` as it resolves in the many images in which `/var/run` is a symlink to `/run`.
pub fn through_var_run(path: &Path) -> PathBuf {
    match path.strip_prefix("/var/run") {
        Ok(rest) => Path::new("/run").iter().chain(rest).collect(),
        Err(_) => path.into(),
    }
}

/// The warnings for `policy` in a container that has secrets at the absolute paths `secrets`.
/// `cwd` is the container's working directory, if it is known.
pub fn warnings(policy: &Policy, cwd: Option<&Path>, secrets: &[PathBuf]) -> Vec<String> {
    let cwd = cwd.unwrap_or(Path::new(UNKNOWN_CWD));
    let denies = Vec::from_iter(policy.deny.fs.iter().map(|rule| match &rule.path {
        RulePath::Literal(_) => {
            FileRule { path: RulePath::of(&rule.path.absolute(cwd)), ..rule.clone() }
        }
        RulePath::Glob(_) => rule.clone(),
    }));
    let denies = PatternIndex::of(&denies);
    let mut warnings = Vec::new();
    for secret in secrets {
        // A deny rule for the secret, for a parent or for every file in it covers such a file.
        let is_denied = |secret: &Path| {
            let any_file = FileRule::new(RulePath::of(&secret.join("\0")), Rights::READ, false);
            denies.rights_for(&any_file).contains(Rights::READ)
        };
        if is_denied(secret) || is_denied(&through_var_run(secret)) {
            continue;
        }
        let segments = RulePath::of(secret).segments(cwd);
        let exposes = |rule: &FileRule| {
            rule.rights().contains(Rights::READ)
                && may_overlap(&rule.path.segments(cwd), &segments)
                && !is_named_by(rule, cwd, secret)
        };
        for (when, rule) in policy.file_grants().filter(|(_, rule)| exposes(rule)) {
            warnings.push(warning(&format!("`{}={rule}`", policy.file_key(when)), secret));
        }
    }
    warnings
}
