//! Resolves a policy's file rules for `wasmlsm run`, which has no mount namespace to prepare.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use wasmlsm_confine::files::{self, Confinement, FileTree, Layout};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Plan, Preopen, RuleDestination};

/// Resolves the rules against this process's files, and builds the Landlock rulesets. The gate also
/// keeps the guest out of the user's cache, logs and reviews, whatever the rules allow.
///
/// `renamed` has the directories that events name by the guest's path, each with that path.
/// `destination` is where the user will put the rules that denials suggest.
/// `application_files` has the files of a Spin application.
pub fn resolve(
    plan: &Plan,
    preopens: &[Preopen],
    renamed: &[(OsString, OsString)],
    destination: RuleDestination,
    application_files: Option<&Path>,
    config: &Config,
) -> Result<(Confinement, Vec<OwnedFd>)> {
    let init_pid = rustix::process::getpid().as_raw_pid();
    let (cwd, application_files) = (std::env::current_dir()?, application_files.map(Into::into));
    let layout = Layout { cwd, init_pid, application_files, ..Layout::default() };
    let tree = FileTree::in_current_namespace(
        File::open("/proc").context("cannot open /proc")?.into(),
        layout,
    )?;
    let (mut confinement, rulesets) = files::confine_in_place(&tree, plan, preopens.into())?;
    confinement.watched.moved = renamed.into();
    confinement.watched.hints.destination = destination;
    let protected = [
        (&config.cache, "code cache"),
        (&config.logs.dir, "audit logs"),
        (&config.reviews.dir, "held reviews"),
    ];
    for (directory, name) in protected {
        let resolved = |ancestor: &Path| {
            Some(ancestor.canonicalize().ok()?.join(directory.strip_prefix(ancestor).ok()?))
        };
        let directory: PathBuf =
            directory.ancestors().find_map(resolved).unwrap_or_default().iter().collect();
        if confinement.access.allows_changes_within(&directory) {
            confinement.warnings.push(format!("a write rule covers the {name} in {}; only the gate keeps the guest out, not the kernel", directory.display()));
        }
        confinement.access.protect(&directory, &format!("the protection of the {name}"));
    }
    Ok((confinement, rulesets))
}

/// Whether the guest can see `/proc` through one of `preopens`.
pub fn can_reach_proc(preopens: &[Preopen]) -> bool {
    preopens.iter().any(|preopen| preopen.path() == "/" || preopen.path().starts_with("/proc"))
}
