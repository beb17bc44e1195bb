//! A change to one file on the node, which is applied atomically and can be undone.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A path and the content that it should have.
pub struct Change {
    path: PathBuf,
    content: Content,
}

enum Content {
    Absent,
    /// A configuration file. The old file is backed up, because the user may have edited it.
    Text(String),
    Program(Vec<u8>),
    Symlink(PathBuf),
}

/// The information that is needed to undo an applied change.
pub struct Undo {
    restore: Change,
    backup: Option<PathBuf>,
    /// The directories that the change created, innermost first.
    directories: Vec<PathBuf>,
}

/// Reads a text file. Returns `None` if the file does not exist.
pub fn read(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        text => text.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Returns whether `path` certainly does not exist. Any other error counts as present, so that the
/// change is attempted and reports the real error.
pub fn is_absent(path: &Path) -> bool {
    path.symlink_metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

impl Change {
    pub fn program(path: PathBuf, bytes: Vec<u8>) -> Self {
        Self { path, content: Content::Program(bytes) }
    }

    pub fn text(path: PathBuf, text: String) -> Self {
        Self { path, content: Content::Text(text) }
    }

    pub fn symlink(path: PathBuf, target: PathBuf) -> Self {
        Self { path, content: Content::Symlink(target) }
    }

    pub fn removal(path: PathBuf) -> Self {
        Self { path, content: Content::Absent }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the new text if this change writes a configuration file at `path`.
    pub fn text_for(&self, path: &Path) -> Option<&str> {
        match &self.content {
            Content::Text(text) if self.path == path => Some(text),
            _ => None,
        }
    }

    /// Returns whether the file differs from the wanted content.
    pub fn is_needed(&self) -> bool {
        let differs = |wanted: &[u8]| !fs::read(&self.path).is_ok_and(|found| found == wanted);
        match &self.content {
            Content::Absent => !is_absent(&self.path),
            Content::Text(text) => differs(text.as_bytes()),
            Content::Program(bytes) => differs(bytes),
            Content::Symlink(target) => !self.path.read_link().is_ok_and(|found| found == *target),
        }
    }

    /// Prints what the change would do, for `--dry-run`.
    pub fn describe(&self) {
        self.report(["Would write", "Would remove"], self.backup_name().as_deref());
    }

    /// Backs the file up, applies the change, and prints what was done.
    pub fn apply(&self) -> Result<Undo> {
        let undo = self.back_up().and_then(|undo| self.write_atomically().map(|()| undo));
        let path = self.path.display();
        let undo =
            undo.with_context(|| format!("cannot change {path}; is this running as root?"))?;
        self.report(["Wrote", "Removed"], undo.backup.as_deref());
        Ok(undo)
    }

    fn report(&self, [write, remove]: [&str; 2], backup: Option<&Path>) {
        let verb = if matches!(self.content, Content::Absent) { remove } else { write };
        let note = backup.map(|backup| format!(" (backup: {})", backup.display()));
        outln!("{verb} {}{}", self.path.display(), note.unwrap_or_default());
    }

    /// Returns the first unused `.backup-N` name, so that no earlier backup is overwritten. The
    /// extension keeps the backup from matching an import of `*.toml`.
    fn backup_name(&self) -> Option<PathBuf> {
        if !matches!(self.content, Content::Text(_)) || is_absent(&self.path) {
            return None;
        }
        let mut names =
            (1_u32..).map(|number| self.path.with_added_extension(format!("backup-{number}")));
        names.find(|name| name.symlink_metadata().is_err())
    }

    fn back_up(&self) -> io::Result<Undo> {
        let path = &self.path;
        let content = match &self.content {
            _ if is_absent(path) => Content::Absent,
            _ if path.is_symlink() => Content::Symlink(path.read_link()?),
            Content::Text(_) => Content::Text(fs::read_to_string(path)?),
            _ => Content::Program(fs::read(path)?),
        };
        let backup = self.backup_name();
        backup.as_ref().map(|backup| fs::copy(path, backup)).transpose()?;
        let missing = path.ancestors().skip(1).take_while(|directory| is_absent(directory));
        let directories = missing.map(PathBuf::from).collect();
        Ok(Undo { restore: Self { path: path.clone(), content }, backup, directories })
    }

    /// Replaces the file by rename, so that a running shim keeps its executable and no reader sees
    /// a partly written file.
    fn write_atomically(&self) -> io::Result<()> {
        let directory = self.path.parent().unwrap_or(Path::new("."));
        let (bytes, mut mode) = match &self.content {
            Content::Absent => return fs::remove_file(&self.path),
            Content::Symlink(target) => {
                let staged =
                    tempfile::Builder::new().make_in(directory, |path| symlink(target, path))?;
                return staged.persist(&self.path).map_err(|error| error.error);
            }
            Content::Text(text) => (text.as_bytes(), 0o644),
            Content::Program(bytes) => (&bytes[..], 0o755),
        };
        fs::create_dir_all(directory)?;
        let mut staged = tempfile::NamedTempFile::new_in(directory)?;
        staged.write_all(bytes)?;
        if matches!(self.content, Content::Text(_)) && !is_absent(&self.path) {
            let old = self.path.metadata()?;
            std::os::unix::fs::fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            mode = old.mode();
        }
        staged.as_file().set_permissions(Permissions::from_mode(mode))?;
        staged.as_file().sync_all()?;
        staged.persist(&self.path).map(drop).map_err(|error| error.error)
    }
}

impl Undo {
    pub fn apply(self) -> Result<()> {
        self.restore
            .write_atomically()
            .with_context(|| format!("cannot restore {}", self.restore.path.display()))?;
        // The file has been restored, so a leftover backup or empty directory does no harm.
        let _ = self.backup.map(fs::remove_file);
        let _ = self.directories.iter().try_for_each(fs::remove_dir);
        Ok(())
    }
}
