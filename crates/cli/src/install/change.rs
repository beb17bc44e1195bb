//! One file that is to be written or removed.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct Change {
    path: PathBuf,
    /// `None` removes the file.
    content: Option<Vec<u8>>,
    /// A program has no backup. Anything else may have the user's work in it.
    is_program: bool,
}

/// The text of a file, or `None` if there is none.
pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Whether it is certain that nothing is at `path`. Otherwise the change is tried, and says why it fails.
pub fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

impl Change {
    pub fn program(path: PathBuf, bytes: Vec<u8>) -> Self {
        Self { path, content: Some(bytes), is_program: true }
    }

    pub fn text(path: PathBuf, text: String) -> Self {
        Self { path, content: Some(text.into()), is_program: false }
    }

    pub fn removal(path: PathBuf) -> Self {
        Self { path, content: None, is_program: false }
    }

    pub fn is_needed(&self) -> bool {
        match &self.content {
            Some(content) => fs::read(&self.path).ok().as_ref() != Some(content),
            None => !is_absent(&self.path),
        }
    }

    /// Says what it does, and does it unless this is a `dry_run`.
    pub fn make(self, dry_run: bool) -> Result<()> {
        let path = self.path.display();
        let backup = (self.content.is_some() && !self.is_program && !is_absent(&self.path))
            .then(|| self.backup_name());
        let verb = match (&self.content, dry_run) {
            (Some(_), true) => "Would write",
            (Some(_), false) => "Wrote",
            (None, true) => "Would remove",
            (None, false) => "Removed",
        };
        if !dry_run {
            self.apply(backup.as_deref())
                .with_context(|| format!("cannot change {path}; is this running as root?"))?;
        }
        let note =
            backup.map(|backup| format!(" (backup: {})", backup.display())).unwrap_or_default();
        outln!("{verb} {path}{note}");
        Ok(())
    }

    /// No pattern that imports `*.toml` matches it, and no earlier backup is lost.
    fn backup_name(&self) -> PathBuf {
        let names =
            (1_u32..).map(|number| self.path.with_added_extension(format!("backup-{number}")));
        names.into_iter().find(|name| name.symlink_metadata().is_err()).unwrap_or_default()
    }

    /// By rename, so that a shim that is running keeps its file, and no reader sees half of one.
    fn apply(&self, backup: Option<&Path>) -> io::Result<()> {
        let Some(content) = &self.content else { return fs::remove_file(&self.path) };
        let folder = self.path.parent().unwrap_or(Path::new("."));
        fs::create_dir_all(folder)?;
        let mut staged = tempfile::NamedTempFile::new_in(folder)?;
        staged.write_all(content)?;
        let mut mode = if self.is_program { 0o755 } else { 0o644 };
        if let Some(backup) = backup {
            fs::copy(&self.path, backup)?;
            let old = self.path.metadata()?;
            std::os::unix::fs::fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            mode = old.mode();
        }
        staged.as_file().set_permissions(Permissions::from_mode(mode))?;
        staged.as_file().sync_all()?;
        staged.persist(&self.path).map(drop).map_err(|error| error.error)
    }
}
