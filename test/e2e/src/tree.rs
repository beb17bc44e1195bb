//! A folder of files for one test.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::paths;

/// A folder in which every user may do everything, so that only a policy can deny.
pub struct Tree(TempDir);

impl Tree {
    /// Makes each of the words in `items`: `folder/`, `file=text` or `link->target`.
    pub fn new(items: &str) -> Self {
        crate::node::require_own();
        let tree = Self(TempDir::with_prefix_in("tree-", "/var/lib").unwrap());
        tree.add(items);
        tree
    }

    /// The same, with the test guests in it: a root file system.
    pub fn with_guests(items: &str) -> Self {
        let tree = Self::new(items);
        for name in ["probe", "probe.wasm", "component.wasm"] {
            fs::copy(paths::guests().join(name), tree.path(name)).unwrap();
        }
        tree
    }

    /// Makes more.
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
            for own in path
                .ancestors()
                .take_while(|own| own.starts_with(self.root()))
                .filter(|own| !own.is_symlink())
            {
                fs::set_permissions(own, fs::Permissions::from_mode(0o777)).unwrap();
            }
        }
        fs::set_permissions(self.root(), fs::Permissions::from_mode(0o777)).unwrap();
    }

    /// The folder itself.
    pub fn root(&self) -> &Path {
        self.0.path()
    }

    /// Where `name` is.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// What is in the file `name`.
    #[track_caller]
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).expect(name)
    }
}
