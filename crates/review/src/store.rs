//! The reviews of a node, or of a user of `wasmlsm run`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::FileType;
use rustix::mount::{MountFlags, UnmountFlags};
use serde::{Deserialize, Serialize};
use wasmlsm_audit::Identity;
use wasmlsm_confine::mount_table::mount_beneath;
use wasmlsm_policy::node::Storage;

use crate::baseline::Baseline;
use crate::error::{Doing, show};
use crate::tree::{Tree, kind};
use crate::{Error, Layer, Result};

const LAYOUT: &str = "v1";
const ABOUT: &str = "about.json";
/// How large a review is whose task has ended.
const SIZE: &str = "size";
/// The task was killed for taking too much room.
pub(crate) const OVERFLOWED: &str = "overflowed";
/// What even an empty file costs.
const LEAST_SIZE: u64 = 4096;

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
    let entries = match dir.join(LAYOUT).read_dir() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.doing("list", dir)?,
    };
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    // Without that file it is being made, or has been all but removed.
    paths.retain(|path| path.join(ABOUT).exists());
    paths.sort();
    paths.iter().map(|path| Review::open(path)).collect()
}

impl Review {
    /// Makes an empty one, and notes what is in `folders` now.
    pub fn create(
        storage: &Storage,
        identity: Identity,
        folders: Vec<Folder>,
        marks: Marks,
    ) -> Result<Self> {
        let dir = storage.dir.join(LAYOUT);
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&dir);
        let dir = made.and_then(|()| dir.canonicalize()).doing("hold changes in", &storage.dir)?;
        if let Some(folder) =
            folders.iter().find(|own| dir.starts_with(&own.source) || own.source.starts_with(&dir))
        {
            return Err(Error::Refused(format!(
                "the changes to {} would be held within it, in {}; name a narrower folder",
                show(&folder.source),
                show(&dir)
            )));
        }
        if total_size(storage)? >= storage.max_size {
            return Err(Error::Refused(format!(
                "the changes held for review take all of their {} MiB; see `wasmlsm reviews`, and commit or discard some",
                storage.max_size >> 20
            )));
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let path = dir.join(format!("{:020}-{}", now.as_nanos(), identity.task.replace('/', "_")));
        let review =
            Self { path, about: About { identity, created: now.as_secs(), folders, marks } };
        let filled = review.fill().inspect_err(|_| drop(fs::remove_dir_all(&review.path)));
        filled.doing("hold changes in", &storage.dir).map(|()| review)
    }

    fn fill(&self) -> io::Result<()> {
        fs::create_dir(&self.path)?;
        for (index, Folder { source, .. }) in self.about.folders.iter().enumerate() {
            for name in ["upper", "work", "view"] {
                fs::create_dir_all(self.part(index, name))?;
            }
            // The top of an overlay has the owner and mode of its upper layer.
            let (upper, original) = (self.part(index, "upper"), source.metadata()?);
            if self.about.marks == Marks::Trusted {
                std::os::unix::fs::chown(&upper, Some(original.uid()), Some(original.gid()))?;
            }
            fs::set_permissions(upper, Permissions::from_mode(original.mode()))?;
            Baseline::take(&Tree::new(source)?, &self.part(index, "baseline"))?;
        }
        let staged = self.path.join("about.new");
        let mut about = File::create_new(&staged)?;
        about.write_all(&serde_json::to_vec(&self.about)?)?;
        about.sync_all()?;
        fs::rename(staged, self.path.join(ABOUT))
    }

    /// The one that is kept at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = path.join(ABOUT);
        let about =
            serde_json::from_slice(&fs::read(&file).doing("read", &file)?).doing("read", &file)?;
        Ok(Self { path: path.canonicalize().doing("find", path)?, about })
    }

    /// Where it is kept.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn part(&self, index: usize, name: &str) -> PathBuf {
        self.path.join(index.to_string()).join(name)
    }

    /// A place to mount the folder at `index`.
    pub fn view(&self, index: usize) -> PathBuf {
        self.part(index, "view")
    }

    /// Mounts the folder at `index`, with its layer over it, at `point`.
    pub fn mount(&self, index: usize, point: &Path) -> Result<()> {
        let source = &self.about.folders[index].source;
        let paths = [source.clone(), self.part(index, "upper"), self.part(index, "work")];
        // By descriptor, since an option cannot hold every name, and the task can read the options.
        let opened = paths
            .iter()
            .map(|path| File::open(path).doing("open", path))
            .collect::<Result<Vec<_>>>()?;
        let named = ["lowerdir", "upperdir", "workdir"].iter().zip(&opened);
        let mut options: String =
            named.map(|(key, own)| format!("{key}=/proc/self/fd/{},", own.as_raw_fd())).collect();
        // With these off, each change is whole and at its own path in the upper layer.
        options += "redirect_dir=nofollow,metacopy=off,index=off";
        options.extend((self.about.marks == Marks::User).then_some(",userxattr"));
        let mounted =
            std::ffi::CString::new(options).map_err(io::Error::from).and_then(|options| {
                Ok(rustix::mount::mount(
                    "wasmlsm-review",
                    point,
                    "overlay",
                    MountFlags::empty(),
                    &*options,
                )?)
            });
        mounted.map_err(|error| {
            Error::Refused(format!("cannot mount an overlay on {} ({error}); keep reviews on a local file system such as ext4 or XFS, not in {}", show(source), show(&self.path)))
        })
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

    /// Whether it is locked.
    pub fn is_in_use(&self) -> bool {
        File::open(&self.path).is_ok_and(|folder| folder.try_lock_shared().is_err())
    }

    /// Whether its task was killed for taking too much room.
    pub fn has_overflowed(&self) -> bool {
        self.path.join(OVERFLOWED).exists()
    }

    /// The bytes that it takes, or would take once committed.
    pub fn size(&self) -> io::Result<u64> {
        if let Some(size) =
            fs::read_to_string(self.path.join(SIZE)).ok().and_then(|own| own.parse().ok())
        {
            return Ok(size);
        }
        let mut size = 0_u64;
        for index in 0..self.about.folders.len() {
            let add = |_: &Path, own: &rustix::fs::Stat| {
                let bytes = own.st_size.max(own.st_blocks.saturating_mul(512)).cast_unsigned();
                size = size.saturating_add(bytes.max(LEAST_SIZE));
            };
            Tree::new(&self.part(index, "upper"))?.walk(add, Err)?;
        }
        Ok(size)
    }

    /// Each of its folders.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        (0..self.about.folders.len()).map(|index| Layer::open(self, index)).collect()
    }

    fn unmount(&self) {
        for index in 0..self.about.folders.len() {
            while rustix::mount::unmount(self.view(index), UnmountFlags::DETACH).is_ok() {}
        }
    }

    /// For when its task has ended. If that changed nothing, the review is removed.
    pub fn close(&self) -> Result<()> {
        self.unmount();
        let is_empty =
            |layer: &Layer| layer.is_untouched() && layer.changes().is_ok_and(|own| own.is_empty());
        if self.layers().is_ok_and(|layers| layers.iter().all(is_empty)) {
            return self.discard();
        }
        // It saves measuring, and no more.
        let _ = self.size().and_then(|size| fs::write(self.path.join(SIZE), size.to_string()));
        Ok(())
    }

    /// Removes it, with all that it holds.
    pub fn discard(&self) -> Result<()> {
        self.unmount();
        // First, since what is left of an upper layer would read as other changes.
        let removed = fs::remove_file(self.path.join(ABOUT)).and_then(|()| remove_all(&self.path));
        removed.doing("remove", &self.path)?;
        // What an earlier removal left when it was killed.
        let others =
            self.path.parent().and_then(|dir| dir.read_dir().ok()).into_iter().flatten().flatten();
        let is_old = |path: &Path| {
            path.metadata()
                .and_then(|own| own.modified())
                .is_ok_and(|own| own.elapsed().is_ok_and(|since| since.as_secs() > 3600))
        };
        for path in others
            .map(|entry| entry.path())
            .filter(|path| !path.join(ABOUT).exists() && is_old(path))
        {
            let _ = remove_all(&path);
        }
        Ok(())
    }
}

/// Without root, an overlay's own folder and the copy of a read-only one must be opened up first.
fn remove_all(root: &Path) -> io::Result<()> {
    match fs::remove_dir_all(root) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            let open_up = |path: &Path, status: &rustix::fs::Stat| {
                if kind(status) == FileType::Directory {
                    let _ = fs::set_permissions(root.join(path), Permissions::from_mode(0o700));
                }
            };
            Tree::new(root)?.walk(open_up, Err)?;
            fs::remove_dir_all(root)
        }
        removed => removed,
    }
}

/// Of those reviews that can be measured.
pub(crate) fn total_size(storage: &Storage) -> Result<u64> {
    Ok(reviews(&storage.dir)?.iter().filter_map(|own| own.size().ok()).fold(0, u64::saturating_add))
}
