//! Writes the state directory, in which the shim must never find a partial or an outdated file.
//!
//! Nothing is flushed to the disk. After a power failure a file may be empty, which stops the tasks
//! that need it until the agent has started and has written it again.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use wasmlsm_policy::Diagnostics;
use wasmlsm_policy::cluster::{Resources, state};

const LOCK_FILE: &str = "lock";
/// The file that is written and then renamed. There is only one writer, so one name is enough, and
/// an agent that is killed leaves nothing to clean up.
const STAGING_FILE: &str = "staging";
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// The state directory, locked against other agents. All paths are relative to it.
#[derive(Debug)]
pub struct Store {
    root: PathBuf,
    /// The changes that have failed: the content that a file should have, or `None` to remove it.
    failed: RefCell<BTreeMap<PathBuf, Option<String>>>,
    _lock: File,
}

impl Store {
    /// Creates the directory if necessary. From then on, the shim refuses the pods of any namespace
    /// that has no file in it.
    pub fn open(root: &Path) -> Result<Self> {
        let lock = make_directory(root).and_then(|()| create(&root.join(LOCK_FILE)));
        let lock = lock.with_context(|| {
            format!("cannot write to {}; run as root, with that directory mounted", root.display())
        })?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { root: root.into(), failed: RefCell::default(), _lock: lock }),
            Err(TryLockError::WouldBlock) => {
                bail!("another agent is using {}; run one agent on each node", root.display())
            }
            Err(error) => Err(error).with_context(|| format!("cannot lock {}", root.display())),
        }
    }

    pub(super) fn contains(&self, path: &Path) -> bool {
        self.root.join(path).exists()
    }

    pub(super) fn read_json<T: DeserializeOwned>(&self, path: &Path) -> Option<T> {
        serde_json::from_slice(&fs::read(self.root.join(path)).ok()?).ok()
    }

    pub(super) fn write(&self, path: &Path, content: String) {
        self.change(path, Some(content));
    }

    pub(super) fn write_json(&self, path: &Path, value: &impl Serialize) {
        self.write(path, format!("{}\n", serde_json::json!(value)));
    }

    pub(super) fn remove(&self, path: &Path) {
        self.change(path, None);
    }

    /// Removes each file beneath `directory` that is not in `kept`.
    pub(super) fn prune(&self, directory: &Path, kept: &HashSet<PathBuf>) {
        self.failed
            .borrow_mut()
            .retain(|path, _| !path.starts_with(directory) || kept.contains(path));
        for entry in self.root.join(directory).read_dir().into_iter().flatten().flatten() {
            let path = directory.join(entry.file_name());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.prune(&path, kept);
            } else if !kept.contains(&path) {
                self.remove(&path);
            }
        }
    }

    /// Repeats the changes that have failed, for as long as the agent runs.
    pub(super) async fn retry_failed(&self) {
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            self.retry_once();
        }
    }

    fn retry_once(&self) {
        self.failed
            .borrow_mut()
            .retain(|path, content| self.apply(path, content.as_deref()).is_err());
    }

    fn change(&self, path: &Path, content: Option<String>) {
        self.failed.borrow_mut().remove(path);
        let Err(error) = self.apply(path, content.as_deref()) else { return };
        let file = self.root.join(path);
        tracing::error!("cannot update {}, and will try again: {error}", file.display());
        // The old content may allow more than the new. An empty file needs no space, and stops the
        // tasks that need it.
        if let Err(error) = create(&file) {
            tracing::error!("cannot empty {} either: {error}", file.display());
        }
        self.failed.borrow_mut().insert(path.into(), content);
    }

    fn apply(&self, path: &Path, content: Option<&str>) -> io::Result<()> {
        let file = self.root.join(path);
        let directory = file.parent().unwrap_or(&self.root);
        let Some(content) = content else {
            match fs::remove_file(&file) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                // This fails, as it should, unless the directory is now empty.
                _ => _ = fs::remove_dir(directory),
            }
            return Ok(());
        };
        if fs::read(&file).is_ok_and(|old| old == content.as_bytes()) {
            return Ok(());
        }
        make_directory(directory)?;
        let staging = self.root.join(STAGING_FILE);
        create(&staging)?.write_all(content.as_bytes())?;
        fs::rename(staging, file)
    }
}

impl Resources for Store {
    fn document(&self, namespace: Option<&str>, name: &str) -> Result<Option<String>, Diagnostics> {
        let file = self.root.join(state::policy_path(namespace, name));
        match fs::read_to_string(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            text => text.map(Some).map_err(|error| {
                Diagnostics::about_file(&file, error.to_string(), "see the log of the node's agent")
            }),
        }
    }

    /// The agent's messages suggest no names, because those would differ between agents.
    fn names(&self, _namespace: Option<&str>) -> Vec<String> {
        Vec::new()
    }
}

fn make_directory(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

fn create(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_second_agent_cannot_open_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let first = Store::open(root.path()).unwrap();
        assert!(Store::open(root.path()).unwrap_err().to_string().contains("another agent"));
        drop(first);
        Store::open(root.path()).unwrap();
    }

    #[test]
    fn a_file_that_cannot_be_replaced_is_emptied_until_the_write_succeeds() {
        let root = tempfile::tempdir().unwrap();
        let (store, path) = (Store::open(root.path()).unwrap(), Path::new("policies/ceiling"));
        let content = || fs::read_to_string(root.path().join(path)).unwrap();
        store.write(path, "wide".into());
        fs::create_dir(root.path().join(STAGING_FILE)).unwrap();
        store.write(path, "narrow".into());
        store.retry_once();
        assert_eq!(content(), "");
        fs::remove_dir(root.path().join(STAGING_FILE)).unwrap();
        store.retry_once();
        assert_eq!(content(), "narrow");
    }

    #[test]
    fn pruning_removes_only_the_unlisted_files_of_one_directory() {
        let root = tempfile::tempdir().unwrap();
        let store = Store::open(root.path()).unwrap();
        let paths =
            ["policies/a/kept", "policies/a/old", "policies/b/old", "pods/c"].map(Path::new);
        paths.iter().for_each(|path| store.write(path, "text".into()));
        store.prune(Path::new("policies"), &HashSet::from([paths[0].into()]));
        assert_eq!(paths.map(|path| store.contains(path)), [true, false, false, true]);
        assert!(!store.contains(Path::new("policies/b")));
    }
}
