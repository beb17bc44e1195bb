//! Unpacks the files of an application's components.
//!
//! The locked application lists every file with its path and its digest. The content is inlined
//! there, is a layer of its own, or is somewhere in a bundle, which is a compressed tar file. The
//! names in a bundle are checked but never used: as in Spin, its files are found by their digests.
//! Only directories and regular files are created, so no path can lead through a symlink.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use flate2::read::GzDecoder;
use sha2::{Digest, Sha256};

use crate::application::Application;
use crate::image::{self, Blobs, Image};
use crate::locked::LockedFile;
use crate::text::{printable, quoted};

/// The most bytes that an application's layers may unpack to.
const MAX_UNPACKED_SIZE: u64 = 1 << 30;
/// The most files and directories of all components, and also the most entries of all bundles.
const MAX_ENTRIES: usize = 50_000;
const MAX_PATH_LENGTH: usize = 1024;
/// The most that may come before the content of a bundle's entry. The `tar` crate keeps long names
/// and PAX records in memory, whatever their size.
const MAX_HEADER_SIZE: u64 = 16 << 10;
/// The name of a bundle's file until its digest is known. No component's id has a dot.
const UNIDENTIFIED: &str = ".unidentified";
const CANNOT_WRITE: &str = "cannot write the application's files";

impl Image {
    /// Writes the files of each component of `application` to `directory/ID`. `directory` must be
    /// empty, and nobody else may write to it.
    pub fn unpack_files(
        &self,
        application: &Application,
        directory: &Path,
        blobs: &dyn Blobs,
    ) -> Result<()> {
        let mut unpacker = Unpacker::new(directory);
        let is_retained = |id: &str| application.components.iter().any(|it| it.id == id);
        for component in self.locked.components.iter().filter(|it| is_retained(&it.id)) {
            for file in &component.files {
                unpacker.add(&component.id, file).with_context(|| {
                    format!("the file {} of the component `{}`", quoted(&file.path), component.id)
                })?;
            }
        }
        let (bundles, others) = self.bundles_and_other_layers();
        for layer in others {
            if let Some(paths) = unpacker.wanted.remove(&*layer.digest) {
                unpacker.write(&paths, &layer.read(blobs)?)?;
            }
        }
        for layer in bundles {
            (unpacker.unpack_bundle(&layer.read(blobs)?))
                .with_context(|| format!("the archive {}", printable(&layer.digest)))?;
        }
        let Some((digest, paths)) = unpacker.wanted.first_key_value() else { return Ok(()) };
        bail!(
            "the file {} is missing: no layer has content with the digest {}; push the image again",
            quoted(&paths[0].strip_prefix(directory)?.to_string_lossy()),
            printable(digest)
        )
    }
}

struct Unpacker<'a> {
    directory: &'a Path,
    /// The files that are still to be written, by the digest of their content.
    wanted: BTreeMap<&'a str, Vec<PathBuf>>,
    files: BTreeSet<PathBuf>,
    directories: BTreeSet<PathBuf>,
    bundle_entries: usize,
    unpacked_size: u64,
}

impl<'a> Unpacker<'a> {
    fn new(directory: &'a Path) -> Self {
        let (wanted, files, directories) = Default::default();
        Self { directory, wanted, files, directories, bundle_entries: 0, unpacked_size: 0 }
    }

    /// Creates the parents of `file`, and writes it if its content is inlined.
    fn add(&mut self, component: &str, file: &'a LockedFile) -> Result<()> {
        let inside = Path::new(&file.path);
        check_stays_inside(inside)?;
        ensure!(inside.file_name().is_some(), "it has no name; push the image again");
        let relative: PathBuf = Path::new(component).join(inside).components().collect();
        let path = self.directory.join(&relative);
        self.create_directory(relative.parent().unwrap_or(&relative))?;
        ensure!(
            !self.directories.contains(&relative) && self.files.insert(relative),
            "the component has something else at that path; remove one of the two"
        );
        check_count(self.files.len() + self.directories.len())?;
        match (&file.inline, &file.digest) {
            (Some(inline), digest) => {
                let content = BASE64_STANDARD_NO_PAD
                    .decode(inline.trim_end_matches('='))
                    .map_err(|_| anyhow!("its content is not base64; push the image again"))?;
                digest.iter().try_for_each(|digest| image::check_digest(&content, digest))?;
                self.write(&[path], &content)?;
            }
            (None, Some(digest)) => self.wanted.entry(digest).or_default().push(path),
            (None, None) => bail!("it has neither content nor a digest; push the image again"),
        }
        Ok(())
    }

    fn create_directory(&mut self, relative: &Path) -> Result<()> {
        let is_missing = |it: &&Path| *it != "" && !self.directories.contains(*it);
        for missing in Vec::from_iter(relative.ancestors().take_while(is_missing)).iter().rev() {
            ensure!(!self.files.contains(*missing), "its parent is a file; remove one of the two");
            let path = self.directory.join(missing);
            fs::create_dir(&path).context("cannot create its directory")?;
            fs::set_permissions(&path, Permissions::from_mode(0o755))?;
            self.directories.insert(missing.into());
        }
        Ok(())
    }

    fn count_size(&mut self, size: u64) -> Result<()> {
        self.unpacked_size = self.unpacked_size.saturating_add(size);
        ensure!(
            self.unpacked_size <= MAX_UNPACKED_SIZE,
            "the files unpack to over the limit of {} GiB; put large files in a volume",
            MAX_UNPACKED_SIZE >> 30
        );
        Ok(())
    }

    /// Writes `content` to the first of `paths`, and makes the others hard links to it.
    fn write(&mut self, paths: &[PathBuf], content: &[u8]) -> Result<()> {
        self.count_size(content.len() as u64)?;
        create_file(&paths[0])?.write_all(content).context(CANNOT_WRITE)?;
        link(&paths[0], &paths[1..])
    }

    fn unpack_bundle(&mut self, compressed: &[u8]) -> Result<()> {
        let damaged = |error: io::Error| {
            anyhow!("it is damaged ({}); push the image again", printable(&error.to_string()))
        };
        let allowance = Cell::new(MAX_HEADER_SIZE);
        let mut archive = tar::Archive::new(Metered(GzDecoder::new(compressed), &allowance));
        let unidentified = self.directory.join(UNIDENTIFIED);
        for entry in archive.entries().map_err(damaged)? {
            let mut entry = entry.map_err(damaged)?;
            let (name, kind) = (entry.path().map_err(damaged)?, entry.header().entry_type());
            let item = || format!("its entry {}", quoted(&name.to_string_lossy()));
            check_stays_inside(&name).with_context(item)?;
            ensure!(
                kind.is_file() || kind.is_dir(),
                "{} is neither a regular file nor a directory; remove it",
                item()
            );
            self.bundle_entries += 1;
            check_count(self.bundle_entries)?;
            self.count_size(entry.size())?;
            allowance.set(entry.size() + MAX_HEADER_SIZE);
            if kind.is_dir() {
                continue;
            }

            let (mut file, mut hasher) = (create_file(&unidentified)?, Sha256::new());
            let mut buffer = [0; 32 << 10];
            while let length @ 1.. = entry.read(&mut buffer).map_err(damaged)? {
                hasher.update(&buffer[..length]);
                file.write_all(&buffer[..length]).context(CANNOT_WRITE)?;
            }
            let paths = self.wanted.remove(&*image::digest_of(hasher));
            link(&unidentified, &paths.unwrap_or_default())?;
            fs::remove_file(&unidentified)?;
        }
        Ok(())
    }
}

/// A reader that fails once it has used up its allowance of bytes.
struct Metered<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let remaining = self.1.get().checked_sub(length as u64);
        self.1.set(remaining.ok_or_else(|| io::Error::other("an entry's header is too large"))?);
        Ok(length)
    }
}

fn check_stays_inside(path: &Path) -> Result<()> {
    ensure!(
        path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        "its path leads outside its directory; push the image again, with no `..` or leading `/`"
    );
    ensure!(
        path.as_os_str().len() <= MAX_PATH_LENGTH,
        "its path is over the limit of {MAX_PATH_LENGTH} bytes; shorten it"
    );
    Ok(())
}

fn check_count(count: usize) -> Result<()> {
    ensure!(
        count <= MAX_ENTRIES,
        "the application is over the limit of {MAX_ENTRIES} files and directories; put them in a \
         volume"
    );
    Ok(())
}

/// Creates a file that every user can read, whatever the umask is.
fn create_file(path: &Path) -> Result<File> {
    let file = File::create_new(path).context(CANNOT_WRITE)?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok(file)
}

fn link(original: &Path, paths: &[PathBuf]) -> Result<()> {
    paths.iter().try_for_each(|path| fs::hard_link(original, path)).context(CANNOT_WRITE)
}
