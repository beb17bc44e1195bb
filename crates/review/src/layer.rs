//! One reviewed directory: its baseline, its original, its upper layer, and the journal of the
//! changes that have been committed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::baseline::Baseline;
use crate::error::{IoContext, display_path};
use crate::tree::Tree;
use crate::upper_layer::WrittenEntries;
use crate::{Change, ChangeKind, Error, Result, Review, ReviewedDirectory, XattrNamespace};

/// One reviewed directory, with the changes that the task has made in it.
#[derive(Debug)]
pub struct Layer {
    /// The directory that this layer covers.
    pub folder: ReviewedDirectory,
    pub(crate) original: Tree,
    pub(crate) upper: Tree,
    pub(crate) baseline: Baseline,
    pub(crate) written: WrittenEntries,
    pub(crate) xattr_namespace: XattrNamespace,
    /// The temporary name under which a commit writes a file before renaming it into place.
    pub(crate) staging_name: String,
    journal: PathBuf,
    /// The committed changes: each path, and whether the change was its deletion.
    committed: HashSet<(PathBuf, bool)>,
}

impl Layer {
    pub(crate) fn open(review: &Review, index: usize) -> Result<Self> {
        let reviewed = review.about.folders[index].clone();
        let [upper, baseline, journal] =
            ["upper", "baseline", "done"].map(|name| review.layer_path(index, name));
        let entries = match fs::read(&journal) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries.io_context("read", &journal)?,
        };
        // A journal entry is a NUL byte, `+` or `-`, the path, and `//`. An entry that was only
        // partly written lacks the `//`, and is ignored.
        let entry = |bytes: &[u8]| {
            let (sign, path) = bytes.strip_suffix(b"//")?.split_first()?;
            Some((PathBuf::from(OsStr::from_bytes(path)), *sign == b'-'))
        };
        let review_name = review.path().file_name().unwrap_or_default().to_string_lossy();
        let staging_name = format!(".wasmlsm-{review_name:.20}");
        let baseline = Baseline::load(&baseline).io_context("read", &baseline)?;
        let original = open_original(review, index, &baseline)?;
        let (upper_path, upper) = (&upper, Tree::new(&upper).io_context("open", &upper)?);
        let mut written =
            WrittenEntries::read(&upper, &original, &baseline, review.about.xattr_namespace)
                .io_context("read", upper_path)?;
        // An interrupted commit can leave the staging name in the upper layer too. It is not the
        // task's change.
        written.entries.retain(|path, _| !path.iter().any(|name| *name == *staging_name));
        Ok(Self {
            original,
            upper,
            baseline,
            written,
            xattr_namespace: review.about.xattr_namespace,
            staging_name,
            committed: entries.split(|byte| *byte == 0).filter_map(entry).collect(),
            folder: reviewed,
            journal,
        })
    }

    /// The tree and the path from which to read the file that the task left at `path`. A file that
    /// only moved with its directory is still in the original.
    pub(crate) fn content_location<'a>(&'a self, path: &'a Path) -> (&'a Tree, &'a Path) {
        self.written
            .sources
            .get(path)
            .map_or((&self.upper, path), |source| (&self.original, source))
    }

    /// Whether none of this layer's changes has been committed.
    pub(crate) fn has_no_commits(&self) -> bool {
        self.committed.is_empty()
    }

    pub(crate) fn is_committed(&self, path: &Path, kind: ChangeKind) -> bool {
        self.committed.contains(&(path.into(), kind == ChangeKind::Deleted))
    }

    /// Appends `change` to the journal.
    ///
    /// Losing an entry is harmless: the original then already matches what the task wrote, so the
    /// path does not show as a change.
    pub(crate) fn record_committed(&mut self, change: &Change) -> io::Result<()> {
        let is_deletion = change.kind == ChangeKind::Deleted;
        let entry =
            [if is_deletion { b"\0-" } else { b"\0+" }, change.path.as_os_str().as_bytes(), b"//"]
                .concat();
        let journal = File::options().append(true).create(true).open(&self.journal);
        match journal.and_then(|mut journal| journal.write_all(&entry)) {
            // The task may have filled the disk, and committing is how the user frees space.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
            result => result?,
        }
        self.committed.insert((change.path.clone(), is_deletion));
        Ok(())
    }
}

/// Opens the original. Fails if its path now leads to a different directory than the one that the
/// task saw.
fn open_original(review: &Review, index: usize, baseline: &Baseline) -> Result<Tree> {
    let source = &review.about.folders[index].source;
    let open = || -> io::Result<_> {
        let original = Tree::new(source)?;
        let file_system = original.file_system()?;
        let is_same = review.about.file_systems.get(index).is_none_or(|seen| *seen == file_system)
            && baseline.has_same_directory(&original, "".as_ref())?;
        Ok(is_same.then_some(original))
    };
    let cause = match open() {
        Ok(Some(original)) => return Ok(original),
        Ok(None) => "another directory is at that path".into(),
        Err(error) => error.to_string(),
    };
    Err(Error::Refused(format!(
        "{} is not the directory that the task saw ({cause}); mount its volume again, or move it back. The changes stay held in {}",
        display_path(source),
        display_path(review.path())
    )))
}
