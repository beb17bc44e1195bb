//! One file that is to be written or removed.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub struct Change {
    path: PathBuf,
    content: Content,
}

enum Content {
    Absent,
    /// It gets a backup, since it may have the user's work in it.
    Text(String),
    Program(Vec<u8>),
    Symlink(PathBuf),
}

/// What takes a change back.
pub struct Undo {
    restore: Change,
    backup: Option<PathBuf>,
    /// Those that the change has made, innermost first.
    directories: Vec<PathBuf>,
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

    /// The text that it writes, if it is to `path`.
    pub fn text_for(&self, path: &Path) -> Option<&str> {
        match &self.content {
            Content::Text(text) if self.path == path => Some(text),
            _ => None,
        }
    }

    pub fn is_needed(&self) -> bool {
        let differs = |wanted: &[u8]| !fs::read(&self.path).is_ok_and(|found| found == wanted);
        match &self.content {
            Content::Absent => !is_absent(&self.path),
            Content::Text(text) => differs(text.as_bytes()),
            Content::Program(bytes) => differs(bytes),
            Content::Symlink(target) => !self.path.read_link().is_ok_and(|found| found == *target),
        }
    }

    /// Says what it would do.
    pub fn describe(&self) {
        self.report(["Would write", "Would remove"], self.backup_name().as_deref());
    }

    /// Does it, and says so.
    pub fn make(&self) -> Result<Undo> {
        let undo = self.back_up().and_then(|undo| self.apply().map(|()| undo));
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

    /// No pattern that imports `*.toml` matches it, and no earlier backup is lost.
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

    /// By rename, so that a shim that is running keeps its file, and no reader sees half of one.
    fn apply(&self) -> io::Result<()> {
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
    pub fn make(self) -> Result<()> {
        self.restore
            .apply()
            .with_context(|| format!("cannot restore {}", self.restore.path.display()))?;
        // The file is as it was, so it does no harm if these stay.
        let _ = self.backup.map(fs::remove_file);
        let _ = self.directories.iter().try_for_each(fs::remove_dir);
        Ok(())
    }
}
