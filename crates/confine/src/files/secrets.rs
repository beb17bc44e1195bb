//! Finds a container's secrets, and the allow rules that cover one without naming it.

use std::path::{Path, PathBuf};

use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::secrets::{self, SECRET_DIRECTORIES};
use wasmlsm_policy::{FileAccess, FileKind, Rights};

use super::tree::FileTree;

/// The image chooses how many files `/run/secrets` has, so only this many are examined.
const MAX_FILES: usize = 100;

/// A secret volume, or a secret file that is not a volume.
pub(super) struct Secret {
    /// The path by which a rule names it.
    pub name: PathBuf,
    /// The path with all symlinks resolved.
    path: PathBuf,
}

/// The secret volumes, followed by the other files in `/run/secrets`. Compose copies a secret from
/// an environment variable to that directory, and mounts nothing.
pub(super) fn find(tree: &FileTree) -> Vec<Secret> {
    let volumes = tree.volumes.iter().filter(|volume| volume.secret);
    let volumes = volumes
        .map(|volume| Secret { name: volume.destination.clone(), path: volume.path.clone() });
    let name = Path::new(SECRET_DIRECTORIES[0]);
    let directory = tree.is_container.then(|| tree.resolve(name).ok()).flatten();
    let directory = directory.filter(|found| found.kind == FileKind::Dir);
    let entries = directory.and_then(|found| found.path.read_dir().ok()).into_iter().flatten();
    let is_copied = |entry: &std::fs::DirEntry| {
        entry.file_type().is_ok_and(|kind| kind.is_file())
            && tree.volume_containing(&entry.path()).is_none_or(|volume| !volume.secret)
    };
    let files = (entries.take(MAX_FILES).flatten().filter(is_copied))
        .map(|entry| Secret { name: name.join(entry.file_name()), path: entry.path() });
    volumes.chain(files).collect()
}

/// The allow rules that cover a secret. They are collected first and judged later, because a deny
/// rule may still take the secret away.
pub(super) struct Exposures<'a> {
    cwd: &'a Path,
    secrets: Vec<Secret>,
    /// Each warning, with the path in the secret that the rule makes readable.
    found: Vec<(String, PathBuf)>,
}

impl<'a> Exposures<'a> {
    pub fn new(tree: &'a FileTree) -> Self {
        Self { cwd: &tree.layout.cwd, secrets: find(tree), found: Vec::new() }
    }

    /// Notes that `rule`, which messages call `item`, grants `rights` on the resolved `path`.
    pub fn add(&mut self, rule: &FileRule, item: &str, path: &Path, rights: Rights) {
        for secret in self.secrets.iter().filter(|_| rights.contains(Rights::READ)) {
            let exposed = match path {
                _ if secret.path.starts_with(path) => secret.path.as_path(),
                _ if path.starts_with(&secret.path) => path,
                _ => continue,
            };
            let mut names = [&secret.name, &secret.path].into_iter();
            if !names.any(|name| secrets::is_named_by(rule, self.cwd, name)) {
                self.found.push((secrets::warning(item, &secret.name), exposed.into()));
            }
        }
    }

    /// The warnings for the secrets that the exceptions in `access` leave readable.
    pub fn warnings(self, access: &FileAccess) -> Vec<String> {
        let is_denied = |path: &Path| access.denied(path).contains(Rights::READ);
        let is_each_file_denied = |directory: &Path| {
            let mut entries = directory.read_dir().into_iter().flatten().peekable();
            entries.peek().is_some()
                && entries.all(|entry| entry.is_ok_and(|entry| is_denied(&entry.path())))
        };
        let found = self.found.into_iter();
        let readable = found.filter(|(_, path)| !is_denied(path) && !is_each_file_denied(path));
        readable.map(|(warning, _)| warning).collect()
    }
}
