//! Reads the operator's files in `/etc/wasmlsm`: the node's configuration and its named policies.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Diagnostics, Library, Policy, limits};

#[allow(deprecated)]
pub use crate::deprecated::PolicyFolder;

/// The default path of the node's configuration.
pub const CONFIG: &str = "/etc/wasmlsm/config.toml";
const POLICY_DIRECTORY: &str = "/etc/wasmlsm/policies";
const EXTENSIONS: [&str; 4] = ["yaml", "yml", "toml", "json"];

/// A directory of named policies, in which the policy `NAME` is a file such as `NAME.yaml`.
#[derive(Debug, Clone)]
pub struct PolicyDirectory(pub PathBuf);

impl Default for PolicyDirectory {
    fn default() -> Self {
        Self(POLICY_DIRECTORY.into())
    }
}

/// Loads the configuration from `path`, or from [`CONFIG`] if `path` is `None`. Only the latter may
/// be missing, in which case the defaults apply.
pub fn load(path: Option<&Path>, policies: &PolicyDirectory) -> Result<Config, Diagnostics> {
    let file = path.unwrap_or(Path::new(CONFIG));
    match read(file)? {
        Some(text) => Config::parse(&file.to_string_lossy(), &text, policies),
        None if path.is_none() => Ok(Config::default()),
        None => Err(unreadable(file, &ErrorKind::NotFound.into())),
    }
}

/// Reads a file. Returns `None` only if the path does not exist, because a dangling symlink must
/// not turn a ceiling off.
pub(crate) fn read(path: &Path) -> Result<Option<String>, Diagnostics> {
    let (name, mut bytes) = (path.to_string_lossy(), Vec::new());
    let read_limit = limits::MAX_BYTES as u64 + 1;
    match File::open(path).and_then(|file| file.take(read_limit).read_to_end(&mut bytes)) {
        Ok(length) => {
            limits::check_size(&name, length)?;
            document::decode(&name, &bytes).map(Some)
        }
        Err(error) if error.kind() == ErrorKind::NotFound && is_absent(path) => Ok(None),
        Err(error) => Err(unreadable(path, &error)),
    }
}

/// Whether `path`, which cannot be opened, is certainly missing, and not behind a dangling symlink.
pub(crate) fn is_absent(path: &Path) -> bool {
    for ancestor in path.ancestors() {
        match ancestor.symlink_metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ => return ancestor != path && ancestor.is_dir(),
        }
    }
    // The path is relative, and not even its first component exists.
    true
}

fn unreadable(path: &Path, error: &io::Error) -> Diagnostics {
    Diagnostics::about_file(
        path,
        format!("it cannot be read ({error})"),
        "put a readable file there",
    )
}

impl Library for PolicyDirectory {
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics> {
        let mut found = None;
        for path in EXTENSIONS.map(|extension| self.0.join(format!("{name}.{extension}"))) {
            let Some(text) = read(&path)? else { continue };
            if found
                .replace(document::parse(&path.to_string_lossy(), &text, Format::of(&path), None)?)
                .is_some()
            {
                return Err(Diagnostics::about_file(
                    &path,
                    format!("another file is called `{name}` too"),
                    "remove one",
                ));
            }
        }
        Ok(found)
    }

    fn names(&self) -> Vec<String> {
        let files = self.0.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
        let documents = files.filter(|path| {
            path.extension()
                .is_some_and(|extension| EXTENSIONS.iter().any(|known| extension == *known))
        });
        let mut names: Vec<String> =
            documents.filter_map(|path| Some(path.file_stem()?.to_str()?.into())).collect();
        names.sort();
        names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_behind_a_dangling_symlink_is_an_error_and_a_missing_one_is_not() {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("unmounted", directory.path().join("symlink")).unwrap();
        let outcomes = ["config.toml", "missing/config.toml", "symlink", "symlink/config.toml"]
            .map(|name| read(&directory.path().join(name)).ok());
        assert_eq!(outcomes, [Some(None), Some(None), None, None]);
    }
}
