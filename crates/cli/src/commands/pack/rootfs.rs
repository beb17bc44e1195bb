//! Collects the files of an image's root file system, and writes them as a layer.
//!
//! The layer has no timestamps, and none of the owners and few of the modes of this machine's files,
//! so the same input always gives the same image.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{EntryType, Header};
use wasmlsm_policy::{image, printable};

const TMP: &str = "/tmp";
/// Every client mounts other file systems on these directories.
const MOUNT_POINTS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// The numeric user and group that own a file.
#[derive(Debug, Clone, Copy)]
pub struct Owner {
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    pub const ROOT: Self = Self { uid: 0, gid: 0 };
}

/// The device and inode of a file on this machine.
pub type FileId = (u64, u64);

pub fn file_id(metadata: &Metadata) -> FileId {
    (metadata.dev(), metadata.ino())
}

#[derive(PartialEq)]
enum Content {
    Directory,
    /// A file on this machine, which is read only when the layer is written.
    File(PathBuf),
    Bytes(Vec<u8>),
    Symlink(PathBuf),
}

/// The files of an image, by their absolute paths. In this order a directory comes before its
/// contents.
pub struct RootFs(BTreeMap<PathBuf, (Content, Owner)>);

impl RootFs {
    /// A root file system that has only `/tmp`.
    pub fn new() -> Self {
        Self([(TMP.into(), (Content::Directory, Owner::ROOT))].into())
    }

    pub fn add_bytes(&mut self, path: &Path, bytes: Vec<u8>) -> Result<()> {
        self.insert(path, Content::Bytes(bytes), Owner::ROOT)
    }

    pub fn add_directory(&mut self, path: &Path, owner: Owner) -> Result<()> {
        self.insert(path, Content::Directory, owner)
    }

    /// Adds the file or directory `source` as `destination`. A symlink is followed only if it is
    /// `source` itself. Files in a directory for which `is_left_out` returns true are not added.
    pub fn add_tree(
        &mut self,
        source: &Path,
        destination: &Path,
        owner: Owner,
        is_left_out: impl Fn(&Path, FileId) -> bool,
    ) -> Result<()> {
        let cannot_read = |path: &Path| format!("cannot read {}", shown(path));
        let metadata = source.metadata().with_context(|| cannot_read(source))?;
        let mut pending = vec![(source.to_owned(), destination.to_owned(), metadata)];
        while let Some((source, destination, metadata)) = pending.pop() {
            if is_left_out(&destination, file_id(&metadata)) {
                continue;
            }
            ensure!(
                !destination.starts_with(image::POLICY_PATH),
                "{} is reserved for the image's policy; give that with `--policy`",
                image::POLICY_PATH
            );
            let content = if metadata.is_dir() {
                for entry in source.read_dir().with_context(|| cannot_read(&source))? {
                    let entry = entry.with_context(|| cannot_read(&source))?;
                    let metadata = entry.metadata().with_context(|| cannot_read(&entry.path()))?;
                    pending.push((entry.path(), destination.join(entry.file_name()), metadata));
                }
                Content::Directory
            } else if metadata.is_symlink() {
                Content::Symlink(fs::read_link(&source).with_context(|| cannot_read(&source))?)
            } else if metadata.is_file() {
                Content::File(source)
            } else {
                bail!(
                    "{} is a socket, a FIFO or a device, which an image cannot use; leave it out",
                    shown(&source)
                );
            };
            self.insert(&destination, content, owner)?;
        }
        Ok(())
    }

    /// Adds `path` and its missing parents. Directories merge, and any other collision is an error.
    fn insert(&mut self, path: &Path, content: Content, owner: Owner) -> Result<()> {
        let is_directory = content == Content::Directory;
        let is_hidden = |directory: &&&str| {
            path.starts_with(directory) && !(is_directory && path == Path::new(directory))
        };
        if let Some(directory) = MOUNT_POINTS.iter().find(is_hidden) {
            bail!("a container's own {directory} would hide {}; choose another path", shown(path));
        }
        ensure!(
            !path.iter().any(|name| name.as_encoded_bytes().starts_with(b".wh.")),
            "{} has a name that starts with `.wh.`, which marks a deleted file in an image; rename it",
            shown(path)
        );
        if path.parent().is_none() {
            ensure!(is_directory, "a file cannot replace `/`; give it a name");
            return Ok(());
        }
        for parent in path.ancestors().skip(1).filter(|parent| parent.parent().is_some()) {
            let entry = self.0.entry(parent.into()).or_insert((Content::Directory, Owner::ROOT));
            ensure!(
                entry.0 == Content::Directory,
                "{} is not a directory in the image, so it cannot contain {}; choose another path",
                shown(parent),
                shown(path)
            );
        }
        let replaced = self.0.insert(path.into(), (content, owner));
        ensure!(
            replaced.is_none_or(|(old, _)| is_directory && old == Content::Directory),
            "the image has {} already; choose another path, or end it with `/` to put a file into \
             a directory",
            shown(path)
        );
        Ok(())
    }

    /// Writes the layer as an uncompressed tar file.
    pub fn write(&self, out: impl Write) -> Result<()> {
        let mut layer = tar::Builder::new(BufWriter::new(out));
        for (path, (content, owner)) in &self.0 {
            let name = path.strip_prefix("/")?;
            match content {
                Content::Directory => {
                    let (mode, owner) =
                        if path == TMP { (0o1777, Owner::ROOT) } else { (0o755, *owner) };
                    let mut header = header(EntryType::Directory, mode, owner, 0);
                    layer.append_data(&mut header, name, io::empty())?;
                }
                Content::Bytes(bytes) => {
                    let mut header = header(EntryType::Regular, 0o644, *owner, bytes.len() as u64);
                    layer.append_data(&mut header, name, &**bytes)?;
                }
                Content::Symlink(target) => {
                    let mut header = header(EntryType::Symlink, 0o777, *owner, 0);
                    layer.append_link(&mut header, name, target)?;
                }
                Content::File(source) => append_file(&mut layer, name, source, *owner)
                    .with_context(|| format!("cannot add {}", shown(source)))?,
            }
        }
        Ok(layer.into_inner()?.flush()?)
    }
}

fn append_file(
    layer: &mut tar::Builder<impl Write>,
    name: &Path,
    source: &Path,
    owner: Owner,
) -> Result<()> {
    let file = File::open(source)?;
    let metadata = file.metadata()?;
    let mode = if metadata.mode() & 0o111 == 0 { 0o644 } else { 0o755 };
    let mut header = header(EntryType::Regular, mode, owner, metadata.len());
    let mut content = file.take(metadata.len());
    layer.append_data(&mut header, name, &mut content)?;
    ensure!(
        content.limit() == 0 && content.into_inner().read(&mut [0])? == 0,
        "its size changed while it was read; pack a copy of it"
    );
    Ok(())
}

/// A tar header without a timestamp.
pub fn header(kind: EntryType, mode: u32, owner: Owner, size: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_mode(mode);
    header.set_uid(owner.uid.into());
    header.set_gid(owner.gid.into());
    header.set_mtime(0);
    header
}

fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}
