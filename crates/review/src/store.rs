//! The reviews of a node, or of a user of `wasmlsm run`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use wasmlsm_audit::Identity;
use wasmlsm_confine::mount_table::{Location, mount_beneath};
use wasmlsm_policy::node::Storage;

use crate::baseline::Baseline;
use crate::error::{Doing, show};
use crate::image::{self, Image};
use crate::remove::remove_all;
use crate::room::{RESERVED, SIZE, total_size};
use crate::tree::Tree;
use crate::{Error, Layer, Result};

const LAYOUT: &str = "v1";
const ABOUT: &str = "about.json";
/// The room for reviews ran out while the task was writing.
const OVERFLOWED: &str = "overflowed";

/// One folder whose changes are held.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Folder {
    /// What the task calls it.
    pub name: PathBuf,
    /// The original, with no link in it.
    pub source: PathBuf,
}

impl Folder {
    /// Refuses a `source` that an overlay would not show whole.
    pub fn new(name: &Path, source: &Path) -> Result<Self> {
        let source = source.canonicalize().doing("find", source)?;
        match mount_beneath(&source)? {
            None => Ok(Self { name: name.into(), source }),
            Some(point) => Err(Error::Refused(format!(
                "{} is mounted within it, and a review would hide that; name a narrower folder",
                show(&point)
            ))),
        }
    }
}

/// In which attributes the overlay keeps its marks.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Marks {
    /// Those that only root can see.
    Trusted,
    /// Those that can be set from a user namespace.
    User,
}

/// What a review is of.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct About {
    /// Whose it is.
    #[serde(flatten)]
    pub identity: Identity,
    /// Seconds from 1970 to its task's start.
    pub created: u64,
    /// Its folders.
    pub folders: Vec<Folder>,
    pub(crate) marks: Marks,
    /// The type and id of each folder's file system. A review that an older release made has none.
    #[serde(default)]
    pub(crate) file_systems: Vec<(u64, Option<u64>)>,
}

/// What one run of a task has changed.
#[derive(Debug, Clone)]
pub struct Review {
    path: PathBuf,
    /// What it is of.
    pub about: About,
}

/// Every review in `dir`, the oldest first.
pub fn reviews(dir: &Path) -> Result<Vec<Review>> {
    let mut found = Vec::new();
    let images = Image::all_in(dir)?;
    images.iter().try_for_each(Image::ensure_mounted)?;
    for store in images.iter().map(Image::mount_point).chain([dir]) {
        let entries = match store.join(LAYOUT).read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            entries => entries.doing("list", store)?,
        };
        for entry in entries {
            found.extend(Review::open_if_held(&entry.doing("list", store)?.path())?);
        }
    }
    found.sort_by(|one, other| one.path.file_name().cmp(&other.path.file_name()));
    Ok(found)
}

/// The file systems that hold reviews and are mounted in `dir`.
pub fn mounted_file_systems(dir: &Path) -> Result<Vec<Location>> {
    let images = Image::all_in(dir)?;
    if images.is_empty() {
        return Ok(Vec::new());
    }
    // Otherwise one could be removed while it is being located.
    let _lock = image::lock(dir)?;
    let mounted = images.iter().filter(|image| image.is_mounted());
    mounted.map(|image| Ok(Location::of(image.mount_point())?)).collect()
}

fn make_private(dir: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| dir.canonicalize())
}

impl Review {
    /// Makes an empty one, and notes what is in `folders` now.
    ///
    /// The caller must keep its guest within the limit, with [`Self::reserve`].
    pub fn create(
        storage: &Storage,
        identity: Identity,
        folders: Vec<Folder>,
        marks: Marks,
    ) -> Result<Self> {
        Self::create_in(storage, identity, folders, marks, |_| Ok(None))
    }

    /// The same on a file system that is no larger than the limit, so that no task can exceed it.
    ///
    /// It needs root, and waits for the programs that make and mount that file system.
    pub fn create_bounded(
        storage: &Storage,
        identity: Identity,
        folders: Vec<Folder>,
    ) -> Result<Self> {
        let image = |held| Image::for_new_review(storage, held);
        Self::create_in(storage, identity, folders, Marks::Trusted, image)
    }

    fn create_in(
        storage: &Storage,
        identity: Identity,
        folders: Vec<Folder>,
        marks: Marks,
        image: impl FnOnce(u64) -> Result<Option<Image>>,
    ) -> Result<Self> {
        let dir = make_private(&storage.dir).doing("hold changes in", &storage.dir)?;
        let overlaps =
            |folder: &&Folder| dir.starts_with(&folder.source) || folder.source.starts_with(&dir);
        if let Some(folder) = folders.iter().find(overlaps) {
            return Err(Error::Refused(format!(
                "the changes to {} would be held within it, in {}; name a narrower folder",
                show(&folder.source),
                show(&dir)
            )));
        }
        let no_room = || {
            Error::Refused(format!(
                "the changes held for review take all of their {} MiB; see `wasmlsm reviews`, and commit or discard some",
                storage.max_size >> 20
            ))
        };
        let held = total_size(storage)?;
        if held >= storage.max_size {
            return Err(no_room());
        }

        // Until the review's directory exists, its image counts as empty and could be removed.
        let lock = image::lock(&dir)?;
        let image = image(held)?;
        if image.as_ref().map(Image::is_full).transpose().doing("measure", &dir)? == Some(true) {
            return Err(no_room());
        }
        let store = image.as_ref().map_or(&*dir, Image::mount_point).join(LAYOUT);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let name = format!("{:020}-{}", now.as_nanos(), identity.task.replace('/', "_"));
        let path = make_private(&store).doing("hold changes in", &storage.dir)?.join(name);
        fs::create_dir(&path).doing("hold changes in", &storage.dir)?;
        drop(lock);

        let about =
            About { identity, created: now.as_secs(), folders, marks, file_systems: Vec::new() };
        let mut review = Self { path, about };
        // The first error is the one to report.
        review.fill().inspect_err(|_| drop(review.remove()))?;
        Ok(review)
    }

    fn fill(&mut self) -> Result<()> {
        for index in 0..self.about.folders.len() {
            let source = &self.about.folders[index].source;
            let original = Tree::new(source).doing("open", source)?;
            self.about.file_systems.push(original.file_system().doing("examine", source)?);
            self.make_layer(index, source).doing("hold changes in", &self.path)?;
            Baseline::take(&original, &self.part(index, "baseline"))
                .doing("note the files of", source)?;
        }
        let write_about = || {
            let staged = self.path.join("about.new");
            let mut about = File::create_new(&staged)?;
            about.write_all(&serde_json::to_vec(&self.about)?)?;
            about.sync_all()?;
            fs::rename(staged, self.path.join(ABOUT))?;
            File::open(&self.path)?.sync_all()
        };
        write_about().doing("hold changes in", &self.path)
    }

    fn make_layer(&self, index: usize, source: &Path) -> io::Result<()> {
        for name in ["upper", "work", "view"] {
            fs::create_dir_all(self.part(index, name))?;
        }
        // The top of an overlay has the owner and mode of its upper layer.
        let (upper, original) = (self.part(index, "upper"), source.metadata()?);
        if self.about.marks == Marks::Trusted {
            std::os::unix::fs::chown(&upper, Some(original.uid()), Some(original.gid()))?;
        }
        fs::set_permissions(upper, Permissions::from_mode(original.mode()))
    }

    /// The one that is kept at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = path.join(ABOUT);
        let about =
            serde_json::from_slice(&fs::read(&file).doing("read", &file)?).doing("read", &file)?;
        Ok(Self { path: path.canonicalize().doing("find", path)?, about })
    }

    /// The same, or `None` if it is being made, or has been removed or all but removed.
    pub fn open_if_held(path: &Path) -> Result<Option<Self>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        match Self::open(path) {
            Err(Error::Os { error, .. }) if matches!(error.kind(), NotFound | NotADirectory) => {
                Ok(None)
            }
            review => review.map(Some),
        }
    }

    /// Where it is kept.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn part(&self, index: usize, name: &str) -> PathBuf {
        self.path.join(index.to_string()).join(name)
    }

    fn image(&self) -> Option<Image> {
        Image::at(self.path.parent()?.parent()?)
    }

    pub(crate) fn is_on_full_image(&self) -> bool {
        self.image().is_some_and(|image| image.is_full().unwrap_or(true))
    }

    /// Locks it, unless its task or another command has.
    pub fn lock(&self) -> Result<File> {
        let folder = File::open(&self.path).doing("open", &self.path)?;
        match folder.try_lock() {
            Ok(()) => Ok(folder),
            Err(_) => Err(Error::Refused(format!(
                "the changes of {} are in use; stop the task, or wait for the other command",
                self.about.identity.task
            ))),
        }
    }

    /// A file to lock for as long as a commit may have a staged name in the original.
    pub fn open_staging_lock(&self) -> Result<File> {
        File::open(self.path.join(ABOUT)).doing("open", &self.path)
    }

    /// Whether it is locked.
    pub fn is_in_use(&self) -> bool {
        File::open(&self.path).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Whether the room for reviews ran out while its task was writing.
    pub fn has_overflowed(&self) -> bool {
        self.path.join(OVERFLOWED).exists()
    }

    /// Notes that the room ran out. On a disk too full for the note, the task's errors have told.
    pub fn mark_overflowed(&self) {
        let _ = File::create(self.path.join(OVERFLOWED));
    }

    /// Whether its task's last writes may be missing, because the node crashed or its disk was full.
    pub fn may_have_lost_writes(&self) -> bool {
        self.image().is_some() && !self.path.join(SIZE).exists()
    }

    /// Each of its folders.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        self.check_no_unfinished_copy()?;
        (0..self.about.folders.len()).map(|index| Layer::open(self, index)).collect()
    }

    /// For when its task has ended. If that changed nothing, the review is removed.
    pub fn close(&self) -> Result<()> {
        self.unmount();
        let is_empty =
            |layer: &Layer| layer.is_untouched() && layer.changes().is_ok_and(|own| own.is_empty());
        if self.layers().is_ok_and(|layers| layers.iter().all(is_empty)) {
            return self.discard();
        }
        if self.is_on_full_image() {
            self.mark_overflowed();
        }
        let _ = fs::remove_file(self.path.join(RESERVED));
        // Without this file the review is measured when it is needed, and is known to be in doubt.
        let synced = self.image().map_or(Ok(()), |image| image.sync());
        let _ = synced.and_then(|()| fs::write(self.path.join(SIZE), self.size()?.to_string()));
        Ok(())
    }

    /// Removes it, with all that it holds.
    pub fn discard(&self) -> Result<()> {
        self.unmount();
        // An original that is not there, or too deep a layer, must not keep a review from going.
        for index in 0..self.about.folders.len() {
            Layer::open(self, index).map_or(Ok(()), |layer| layer.remove_staged())?;
        }
        // First, since what is left of an upper layer would read as other changes.
        fs::remove_file(self.path.join(ABOUT)).doing("remove", &self.path)?;
        self.remove()
    }

    fn remove(&self) -> Result<()> {
        remove_all(&self.path).doing("remove", &self.path)?;
        let store = self.path.parent().unwrap_or(&self.path);
        // What an earlier removal left when it was killed.
        let others = store.read_dir().into_iter().flatten().flatten();
        let is_old = |path: &Path| {
            path.metadata()
                .and_then(|own| own.modified())
                .is_ok_and(|own| own.elapsed().is_ok_and(|since| since.as_secs() > 3600))
        };
        for path in others
            .map(|entry| entry.path())
            .filter(|path| matches!(path.join(ABOUT).try_exists(), Ok(false)) && is_old(path))
        {
            let _ = remove_all(&path);
        }
        self.image().map_or(Ok(()), |image| image.remove_if_empty(store))
    }
}
