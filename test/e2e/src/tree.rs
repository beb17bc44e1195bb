//! A temporary directory tree for one test.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::paths;

/// A temporary directory whose files all have mode 0777, so that any denial comes from a policy.
pub struct TempTree(TempDir);

impl TempTree {
    /// Creates a tree from the whitespace-separated `items`. Each item is `directory/`, `file=text`
    /// or `symlink->target`.
    pub fn new(items: &str) -> Self {
        crate::node::require_test_node();
        let tree = Self(TempDir::with_prefix_in("tree-", "/var/lib").unwrap());
        tree.add(items);
        tree
    }

    /// Like [`Self::new`], and also copies the probes in, so that the tree can be a root file
    /// system.
    pub fn with_guests(items: &str) -> Self {
        let tree = Self::new(items);
        for name in ["probe", "probe.wasm", "component.wasm", "p3.wasm"] {
            fs::copy(paths::guests().join(name), tree.path(name)).unwrap();
        }
        tree
    }

    /// Adds `items`, in the syntax of [`Self::new`].
    pub fn add(&self, items: &str) {
        for item in items.split_whitespace() {
            let name = item.split("->").next().unwrap().split('=').next().unwrap();
            let path = self.path(name);
            fs::create_dir_all(if name.ends_with('/') { &path } else { path.parent().unwrap() })
                .unwrap();
            if let Some((_, target)) = item.split_once("->") {
                symlink(target, &path).unwrap();
            } else if let Some((_, text)) = item.split_once('=') {
                fs::write(&path, text).unwrap();
            }
            for ancestor in path
                .ancestors()
                .take_while(|ancestor| ancestor.starts_with(self.root()))
                .filter(|ancestor| !ancestor.is_symlink())
            {
                fs::set_permissions(ancestor, fs::Permissions::from_mode(0o777)).unwrap();
            }
        }
        fs::set_permissions(self.root(), fs::Permissions::from_mode(0o777)).unwrap();
    }

    /// Returns the path of the tree's top directory.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// Returns the host path of `name`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Returns the content of the file `name`.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).expect(name)
    }
}
