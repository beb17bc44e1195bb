//! Finds, opens and locks the stored reviews of a node, or of a user of `wasmlsm run`.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use wasmlsm_confine::mount_table::Location;

use crate::disk_image::{self, DiskImage};
use crate::error::IoContext;
use crate::{Error, Result, ReviewMetadata};

pub(crate) const LAYOUT_VERSION: &str = "v1";
pub(crate) const METADATA_FILE: &str = "about.json";
/// A marker file that says that the quota ran out while the task was writing.
const OVERFLOWED_MARKER: &str = "overflowed";

/// The changes that one run of a task has made, held until they are committed or discarded.
#[derive(Debug, Clone)]
pub struct Review {
    pub(crate) path: PathBuf,
    /// The task and the directories that the review is for.
    pub about: ReviewMetadata,
}

/// Lists the reviews in `dir`, the oldest first. Disk images in `dir` are mounted if necessary.
pub fn reviews(dir: &Path) -> Result<Vec<Review>> {
    let mut found = Vec::new();
    let images = DiskImage::all_in(dir)?;
    images.iter().try_for_each(DiskImage::ensure_mounted)?;
    for store in images.iter().map(DiskImage::mount_point).chain([dir]) {
        let entries = match store.join(LAYOUT_VERSION).read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries.io_context("list", store)?,
        };
        for entry in entries {
            found.extend(Review::open_if_exists(&entry.io_context("list", store)?.path())?);
        }
    }
    found.sort_by(|left, right| left.path.file_name().cmp(&right.path.file_name()));
    Ok(found)
}

/// The locations of the file systems that store reviews and are mounted in `dir`.
pub fn mounted_file_systems(dir: &Path) -> Result<Vec<Location>> {
    let images = DiskImage::all_in(dir)?;
    if images.is_empty() {
        return Ok(Vec::new());
    }
    // The lock keeps an image from being removed while its location is determined.
    let _lock = disk_image::lock(dir)?;
    let mounted = images.iter().filter(|image| image.is_mounted());
    mounted.map(|image| Ok(Location::of(image.mount_point())?)).collect()
}

impl Review {
    /// Opens the review that is stored at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = path.join(METADATA_FILE);
        let about = serde_json::from_slice(&fs::read(&file).io_context("read", &file)?)
            .io_context("read", &file)?;
        Ok(Self { path: path.canonicalize().io_context("find", path)?, about })
    }

    /// Like [`Self::open`], but returns `None` if the review is still being created, or has been
    /// partly or completely removed.
    pub fn open_if_exists(path: &Path) -> Result<Option<Self>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        match Self::open(path) {
            Err(Error::Os { error, .. }) if matches!(error.kind(), NotFound | NotADirectory) => {
                Ok(None)
            }
            review => review.map(Some),
        }
    }

    /// The directory in which the review is stored.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn layer_path(&self, index: usize, name: &str) -> PathBuf {
        self.path.join(index.to_string()).join(name)
    }

    pub(crate) fn image(&self) -> Option<DiskImage> {
        DiskImage::at(self.path.parent()?.parent()?)
    }

    pub(crate) fn is_on_full_image(&self) -> bool {
        self.image().is_some_and(|image| image.is_full().unwrap_or(true))
    }

    /// Locks the review. Fails if its task or another command holds the lock.
    pub fn lock(&self) -> Result<File> {
        let directory = File::open(&self.path).io_context("open", &self.path)?;
        match directory.try_lock() {
            Ok(()) => Ok(directory),
            Err(_) => Err(Error::Refused(format!(
                "the changes of {} are in use; stop the task, or wait for the other command",
                self.about.identity.task
            ))),
        }
    }

    /// Opens the file to keep locked for as long as a commit may have a staged file in the
    /// original.
    pub fn open_staging_lock(&self) -> Result<File> {
        File::open(self.path.join(METADATA_FILE)).io_context("open", &self.path)
    }

    /// Whether the review's task or a command holds its lock.
    pub fn is_in_use(&self) -> bool {
        File::open(&self.path).is_ok_and(|directory| directory.try_lock_shared().is_err())
    }

    /// Whether the quota ran out while the task was writing.
    pub fn has_overflowed(&self) -> bool {
        self.path.join(OVERFLOWED_MARKER).exists()
    }

    /// Records that the quota ran out. If the disk is too full even for the marker file, the task's
    /// own write errors have already shown the problem.
    pub fn mark_overflowed(&self) {
        let _ = File::create(self.path.join(OVERFLOWED_MARKER));
    }
}
