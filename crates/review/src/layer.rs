//! One folder of a review: its three states, and the journal of what has been committed.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::baseline::Baseline;
use crate::error::{Doing, show};
use crate::tree::Tree;
use crate::written::Written;
use crate::{Change, Error, Folder, Kind, Marks, Result, Review};

/// One folder, with what its task has changed in it.
#[derive(Debug)]
pub struct Layer {
    /// Which folder it is.
    pub folder: Folder,
    pub(crate) original: Tree,
    pub(crate) upper: Tree,
    pub(crate) baseline: Baseline,
    pub(crate) written: Written,
    pub(crate) marks: Marks,
    /// The name under which a file is written before it takes its place.
    pub(crate) staged: String,
    journal: PathBuf,
    /// Each path with whether it was its deletion.
    done: HashSet<(PathBuf, bool)>,
}

impl Layer {
    pub(crate) fn open(review: &Review, index: usize) -> Result<Self> {
        let folder = review.about.folders[index].clone();
        let [upper, baseline, journal] =
            ["upper", "baseline", "done"].map(|own| review.part(index, own));
        let entries = match fs::read(&journal) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            entries => entries.doing("read", &journal)?,
        };
        // An entry is `\0`, a sign, the path, and `//`. One that was cut short lacks its end.
        let entry = |bytes: &[u8]| {
            let (sign, path) = bytes.strip_suffix(b"//")?.split_first()?;
            Some((PathBuf::from(OsStr::from_bytes(path)), *sign == b'-'))
        };
        let number = review.path().file_name().unwrap_or_default().to_string_lossy();
        let staged = format!(".wasmlsm-{number:.20}");
        let baseline = Baseline::load(&baseline).doing("read", &baseline)?;
        let original = open_original(review, index, &baseline)?;
        let (place, upper) = (&upper, Tree::new(&upper).doing("open", &upper)?);
        let mut written =
            Written::read(&upper, &original, &baseline, review.about.marks).doing("read", place)?;
        // An interrupted commit can leave that name in the upper layer too.
        written.entries.retain(|path, _| !path.iter().any(|name| *name == *staged));
        Ok(Self {
            original,
            upper,
            baseline,
            written,
            marks: review.about.marks,
            staged,
            done: entries.split(|byte| *byte == 0).filter_map(entry).collect(),
            folder,
            journal,
        })
    }

    /// Where the content is of what the task left at `path`.
    pub(crate) fn content_of<'a>(&'a self, path: &'a Path) -> (&'a Tree, &'a Path) {
        self.written
            .sources
            .get(path)
            .map_or((&self.upper, path), |source| (&self.original, source))
    }

    /// Whether nothing of it has been committed.
    pub(crate) fn is_untouched(&self) -> bool {
        self.done.is_empty()
    }

    pub(crate) fn is_done(&self, path: &Path, kind: Kind) -> bool {
        self.done.contains(&(path.into(), kind == Kind::Deleted))
    }

    /// If this is lost, the original is found to be as the task left it, which is no change either.
    pub(crate) fn note_done(&mut self, change: &Change) -> io::Result<()> {
        let is_deletion = change.kind == Kind::Deleted;
        let entry =
            [if is_deletion { b"\0-" } else { b"\0+" }, change.path.as_os_str().as_bytes(), b"//"]
                .concat();
        let journal = File::options().append(true).create(true).open(&self.journal);
        match journal.and_then(|mut journal| journal.write_all(&entry)) {
            // The task may have filled the disk, and a commit is how to make room.
            Err(error) if error.kind() == io::ErrorKind::StorageFull => {}
            noted => noted?,
        }
        self.done.insert((change.path.clone(), is_deletion));
        Ok(())
    }
}

/// Opens the original, unless its path now leads to another directory than the task saw.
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
        show(source),
        show(review.path())
    )))
}
