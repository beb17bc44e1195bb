//! Creates a review when a task starts, closes it when the task ends, and discards it.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use wasmlsm_audit::Identity;
use wasmlsm_policy::node::Storage;

use crate::baseline::Baseline;
use crate::disk_image::{self, DiskImage};
use crate::error::{IoContext, display_path};
use crate::quota::{RESERVED_FILE, SIZE_FILE, total_size};
use crate::remove::remove_all;
use crate::store::{LAYOUT_VERSION, METADATA_FILE};
use crate::tree::Tree;
use crate::{Error, Layer, Result, Review, ReviewMetadata, ReviewedDirectory, XattrNamespace};

fn create_private_directory(dir: &Path) -> io::Result<PathBuf> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir).and_then(|()| dir.canonicalize())
}

impl Review {
    /// Creates an empty review, and records the baseline of each of `directories`.
    ///
    /// Nothing limits its size. The caller must keep the guest within the quota, using
    /// [`Self::reserve`].
    pub fn create(
        storage: &Storage,
        identity: Identity,
        directories: Vec<ReviewedDirectory>,
        xattr_namespace: XattrNamespace,
    ) -> Result<Self> {
        Self::create_in(storage, identity, directories, xattr_namespace, |_| Ok(None))
    }

    /// Like [`Self::create`], but on a file system that is no larger than the quota, so that no
    /// task can exceed it.
    ///
    /// This needs root, and waits for the programs that create and mount that file system.
    pub fn create_bounded(
        storage: &Storage,
        identity: Identity,
        directories: Vec<ReviewedDirectory>,
    ) -> Result<Self> {
        let image = |used| DiskImage::for_new_review(storage, used);
        Self::create_in(storage, identity, directories, XattrNamespace::Trusted, image)
    }

    fn create_in(
        storage: &Storage,
        identity: Identity,
        directories: Vec<ReviewedDirectory>,
        xattr_namespace: XattrNamespace,
        image: impl FnOnce(u64) -> Result<Option<DiskImage>>,
    ) -> Result<Self> {
        let dir =
            create_private_directory(&storage.dir).io_context("hold changes in", &storage.dir)?;
        let overlaps = |directory: &&ReviewedDirectory| {
            dir.starts_with(&directory.source) || directory.source.starts_with(&dir)
        };
        if let Some(directory) = directories.iter().find(overlaps) {
            return Err(Error::Refused(format!(
                "the changes to {} would be held within it, in {}; name a narrower directory",
                display_path(&directory.source),
                display_path(&dir)
            )));
        }
        let quota_error = || {
            Error::Refused(format!(
                "the changes held for review take all of their {} MiB; see `wasmlsm reviews`, and commit or discard some",
                storage.max_size >> 20
            ))
        };
        let used = total_size(storage)?;
        if used >= storage.max_size {
            return Err(quota_error());
        }

        // Until the review's directory exists, the image counts as empty and could be removed.
        let lock = disk_image::lock(&dir)?;
        let image = image(used)?;
        if image.as_ref().map(DiskImage::is_full).transpose().io_context("measure", &dir)?
            == Some(true)
        {
            return Err(quota_error());
        }
        let store = image.as_ref().map_or(&*dir, DiskImage::mount_point).join(LAYOUT_VERSION);
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let name = format!("{:020}-{}", now.as_nanos(), identity.task.replace('/', "_"));
        let path = create_private_directory(&store)
            .io_context("hold changes in", &storage.dir)?
            .join(name);
        fs::create_dir(&path).io_context("hold changes in", &storage.dir)?;
        drop(lock);

        let about = ReviewMetadata {
            identity,
            created: now.as_secs(),
            folders: directories,
            xattr_namespace,
            file_systems: Vec::new(),
        };
        let mut review = Self { path, about };
        // If the cleanup fails too, the first error is the one to report.
        review.initialize().inspect_err(|_| drop(review.remove()))?;
        Ok(review)
    }

    /// Creates the layers and baselines. `about.json` is written last, because other processes
    /// treat a review as existing only once it has that file.
    fn initialize(&mut self) -> Result<()> {
        for index in 0..self.about.folders.len() {
            let source = &self.about.folders[index].source;
            let original = Tree::new(source).io_context("open", source)?;
            self.about.file_systems.push(original.file_system().io_context("inspect", source)?);
            self.create_layer(index, source).io_context("hold changes in", &self.path)?;
            let recorded = Baseline::record(&original, &self.layer_path(index, "baseline"));
            // A full disk is the review's, whereas most other errors come from reading the source.
            match recorded.as_ref().map_err(std::io::Error::kind) {
                Err(std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded) => {
                    recorded.io_context("hold changes in", &self.path)?
                }
                _ => recorded.io_context("record the baseline of", source)?,
            }
        }
        let write_metadata = || {
            let staged = self.path.join("about.new");
            let mut about = File::create_new(&staged)?;
            about.write_all(&serde_json::to_vec(&self.about)?)?;
            about.sync_all()?;
            fs::rename(staged, self.path.join(METADATA_FILE))?;
            File::open(&self.path)?.sync_all()
        };
        write_metadata().io_context("hold changes in", &self.path)
    }

    fn create_layer(&self, index: usize, source: &Path) -> io::Result<()> {
        for name in ["upper", "work", "view"] {
            fs::create_dir_all(self.layer_path(index, name))?;
        }
        // The root of an overlay gets its owner and mode from the upper layer.
        let (upper, original) = (self.layer_path(index, "upper"), source.metadata()?);
        if self.about.xattr_namespace == XattrNamespace::Trusted {
            std::os::unix::fs::chown(&upper, Some(original.uid()), Some(original.gid()))?;
        }
        fs::set_permissions(upper, Permissions::from_mode(original.mode()))
    }

    /// Whether the task's last writes may be missing, because the node crashed or its disk was
    /// full.
    pub fn may_have_lost_writes(&self) -> bool {
        self.image().is_some() && !self.path.join(SIZE_FILE).exists()
    }

    /// Opens the layer of each reviewed directory.
    pub fn layers(&self) -> Result<Vec<Layer>> {
        self.check_no_unfinished_copy()?;
        (0..self.about.folders.len()).map(|index| Layer::open(self, index)).collect()
    }

    /// Unmounts the review and stores its size, after its task has ended. If the task changed
    /// nothing, the review is removed.
    pub fn close(&self) -> Result<()> {
        self.unmount();
        let is_empty = |layer: &Layer| {
            layer.has_no_commits() && layer.changes().is_ok_and(|changes| changes.is_empty())
        };
        if self.layers().is_ok_and(|layers| layers.iter().all(is_empty)) {
            return self.discard();
        }
        if self.is_on_full_image() {
            self.mark_overflowed();
        }
        let _ = fs::remove_file(self.path.join(RESERVED_FILE));
        // If the size file cannot be written, the review is measured on demand, and
        // `may_have_lost_writes` warns about it.
        let synced = self.image().map_or(Ok(()), |image| image.sync());
        let _ =
            synced.and_then(|()| fs::write(self.path.join(SIZE_FILE), self.size()?.to_string()));
        Ok(())
    }

    /// Removes the review with all its uncommitted changes.
    pub fn discard(&self) -> Result<()> {
        self.unmount();
        // Failing to open a layer, because its original is missing or it is too deep, must not
        // prevent the removal.
        for index in 0..self.about.folders.len() {
            Layer::open(self, index).map_or(Ok(()), |layer| layer.remove_staged())?;
        }
        // This file goes first, because a partly removed upper layer would look like different
        // changes.
        fs::remove_file(self.path.join(METADATA_FILE)).io_context("remove", &self.path)?;
        self.remove()
    }

    fn remove(&self) -> Result<()> {
        remove_all(&self.path).io_context("remove", &self.path)?;
        let store = self.path.parent().unwrap_or(&self.path);
        // Also remove what an earlier removal left behind when it was killed.
        let others = store.read_dir().into_iter().flatten().flatten();
        let is_old = |path: &Path| {
            path.metadata()
                .and_then(|metadata| metadata.modified())
                .is_ok_and(|modified| modified.elapsed().is_ok_and(|age| age.as_secs() > 3600))
        };
        for path in others.map(|entry| entry.path()).filter(|path| {
            matches!(path.join(METADATA_FILE).try_exists(), Ok(false)) && is_old(path)
        }) {
            let _ = remove_all(&path);
        }
        self.image().map_or(Ok(()), |image| image.remove_if_empty(store))
    }
}
