//! The operator's files: the node's configuration and its named policies.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Diagnostics, Library, Policy, limits};

/// Where the node's configuration is.
pub const CONFIG: &str = "/etc/wasmlsm/config.toml";
const POLICIES: &str = "/etc/wasmlsm/policies";
const EXTENSIONS: [&str; 4] = ["yaml", "yml", "toml", "json"];

/// A folder with a document for each policy, named for it.
#[derive(Debug, Clone)]
pub struct PolicyFolder(pub PathBuf);

impl Default for PolicyFolder {
    fn default() -> Self {
        Self(POLICIES.into())
    }
}

/// The configuration in `path`, or else the node's, which need not exist.
pub fn load(path: Option<&Path>, policies: &PolicyFolder) -> Result<Config, Diagnostics> {
    let file = path.unwrap_or(Path::new(CONFIG));
    match read(file)? {
        Some(text) => Config::parse(&file.to_string_lossy(), &text, policies),
        None if path.is_none() => Ok(Config::default()),
        None => Err(unreadable(file, &ErrorKind::NotFound.into())),
    }
}

/// `None` only if nothing has that name: a link to nowhere must not switch a ceiling off.
fn read(path: &Path) -> Result<Option<String>, Diagnostics> {
    let (name, mut bytes) = (path.to_string_lossy(), Vec::new());
    let most = limits::SIZE as u64 + 1;
    match File::open(path).and_then(|file| file.take(most).read_to_end(&mut bytes)) {
        Ok(length) => {
            limits::check_size(&name, length)?;
            document::decode(&name, &bytes).map(Some)
        }
        Err(error) if error.kind() == ErrorKind::NotFound && is_absent(path) => Ok(None),
        Err(error) => Err(unreadable(path, &error)),
    }
}

/// Whether `path`, which cannot be opened, is certainly missing, and not behind a dangling symlink.
fn is_absent(path: &Path) -> bool {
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

impl Library for PolicyFolder {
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
            path.extension().is_some_and(|own| EXTENSIONS.iter().any(|known| own == *known))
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
        let directory = std::env::temp_dir().join(format!("wasmlsm-node-{}", std::process::id()));
        std::fs::create_dir(&directory).unwrap();
        std::os::unix::fs::symlink("unmounted", directory.join("link")).unwrap();
        let outcomes = ["config.toml", "missing/config.toml", "link", "link/config.toml"]
            .map(|name| read(&directory.join(name)).ok());
        std::fs::remove_dir_all(directory).unwrap();
        assert_eq!(outcomes, [Some(None), Some(None), None, None]);
    }
}
