//! A simple reference model of a directory tree and its rules. It shares no code with the gate.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Node {
    Directory,
    File(String),
    Symlink(String),
}

/// The rules for the top directories of the tree. The directory `none` has no rule.
pub const RULES: &str = "tree/rw:rw; tree/ro:ro; tree/make:ro,MReg";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Model(pub BTreeMap<PathBuf, Node>);

/// The expected result of a call.
#[derive(Debug, PartialEq, Eq)]
pub enum Expected {
    /// The call fails regardless of the rules.
    Fails,
    /// The call is valid, but the rules deny it.
    Denied,
    /// The call succeeds and results in this tree.
    Succeeds(Model),
}

fn is_readable(path: &Path) -> bool {
    ["rw", "ro", "make"].iter().any(|top| path.starts_with(top))
}

fn is_writable(path: &Path) -> bool {
    path.starts_with("rw")
}

fn is_in_writable_directory(path: &Path) -> bool {
    path.parent().is_some_and(is_writable)
}

impl Model {
    /// Resolves `name` relative to the directory `from`. The last component need not exist.
    fn resolve(
        &self,
        from: &Path,
        name: &str,
        follow: bool,
        symlinks: &mut u32,
    ) -> Option<PathBuf> {
        let (mut path, mut steps) = (from.to_owned(), name.split('/').peekable());
        while let Some(step) = steps.next() {
            (self.0.get(&path)? == &Node::Directory).then_some(())?;
            path = match step {
                "" | "." => continue,
                ".." => path.parent()?.into(),
                _ => path.join(step),
            };
            if let Some(Node::Symlink(target)) = self.0.get(&path)
                && (follow || steps.peek().is_some())
            {
                *symlinks += 1;
                (*symlinks <= 40 && !target.starts_with('/')).then_some(())?;
                path = self.resolve(path.parent()?, target, true, symlinks)?;
            }
        }
        Some(path)
    }

    fn beneath<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a Node)> {
        self.0.range(top.to_owned()..).take_while(move |(path, _)| path.starts_with(top))
    }

    /// Predicts the result of the probe's `call` on the path `name`. `second` is the call's second
    /// path or its text.
    pub fn expect(&self, call: &str, name: &str, second: &str) -> Expected {
        let mut after = self.clone();
        match after.apply(call, name, second) {
            None => Expected::Fails,
            Some(false) => Expected::Denied,
            Some(true) => Expected::Succeeds(after),
        }
    }

    /// Applies the call as if there were no rules, and returns whether the rules allow it. Returns
    /// `None` if the call itself fails.
    fn apply(&mut self, call: &str, name: &str, second: &str) -> Option<bool> {
        let follows = ["read", "list", "replace", "truncate"].contains(&call);
        let ignores_slash = ["mkdir", "rename"].contains(&call);
        let resolve = |name: &str| {
            let name = if ignores_slash { name.trim_end_matches('/') } else { name };
            self.resolve("".as_ref(), name, follows, &mut 0)
        };
        let (path, to) = (resolve(name)?, resolve(second));
        let is_empty = |model: &Self, path| model.beneath(path).count() == 1;
        let new = match (call, self.0.get(&path)) {
            ("read", Some(Node::File(_))) | ("list", Some(Node::Directory)) => {
                return Some(is_readable(&path));
            }
            ("replace", Some(Node::File(_))) | ("create", None) => Some(Node::File(second.into())),
            ("truncate", Some(Node::File(_))) => Some(Node::File(String::new())),
            ("mkdir", None) => Some(Node::Directory),
            ("symlink", None) => Some(Node::Symlink(second.into())),
            ("unlink", Some(Node::File(_) | Node::Symlink(_))) => None,
            ("rmdir", Some(Node::Directory)) if is_empty(self, &path) => None,
            ("rename", Some(node)) => {
                let to = to?;
                let is_directory = *node == Node::Directory;
                let fits = match self.0.get(&to) {
                    _ if to == path => true,
                    _ if to.starts_with(&path) => false,
                    Some(Node::Directory) => is_directory && is_empty(self, &to),
                    replaced => replaced.is_none() || !is_directory,
                };
                fits.then_some(())?;
                let moved = Vec::from_iter(self.beneath(&path).map(|(old, _)| old.clone()));
                for old in moved {
                    let node = self.0.remove(&old)?;
                    self.0.insert(to.iter().chain(old.strip_prefix(&path).ok()?).collect(), node);
                }
                return Some(is_in_writable_directory(&path) && is_in_writable_directory(&to));
            }
            _ => return None,
        };
        match new {
            Some(node) => self.0.insert(path.clone(), node),
            None => self.0.remove(&path),
        };
        Some(is_in_writable_directory(&path))
    }
}
