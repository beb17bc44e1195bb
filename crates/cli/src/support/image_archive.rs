//! Lists the images in an archive that `wasmlsm pack`, `docker save` or `ctr image export` wrote.
//!
//! The archive is untrusted. Blobs are found by the digest of their content, as containerd finds
//! them, and not by their file names.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use wasmlsm_policy::{path, printable};
use wasmlsm_spin::{Blobs, Layer};

use crate::support::runtime_names::IMAGE_NAME_ANNOTATION;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";
const ZSTD_MAGIC: &[u8] = b"\x28\xb5\x2f\xfd";
/// Where a tar file has the word `ustar`.
const TAR_MAGIC_OFFSET: usize = 257;
const MAX_DOCUMENT_SIZE: u64 = 4 << 20;
/// An index can list very many others, each of which can do the same.
const MAX_MANIFESTS: usize = 1000;
const INCOMPLETE: &str = "a part of an image is missing from it or damaged; save the image again";

/// The position of one file's content in the archive.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Blob {
    offset: u64,
    size: u64,
}

/// One image, for one platform.
pub struct Image {
    pub name: Option<String>,
    pub config: Value,
    /// The layers that are unpacked into the root file system, lowest first.
    pub layers: Vec<Blob>,
    /// Every layer if the image is a Spin application, and otherwise none.
    pub spin_layers: Vec<Layer>,
}

impl Image {
    pub fn is_spin(&self) -> bool {
        !self.spin_layers.is_empty()
    }
}

pub struct Archive {
    file: File,
    by_name: HashMap<PathBuf, Blob>,
    by_digest: HashMap<String, Blob>,
}

/// Whether `path` is meant as an image archive, judging by its name or its first bytes.
pub fn is_archive(path: &Path) -> bool {
    let start = first_bytes(path);
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("tar"))
        || is_compressed(&start)
        || start
            .get(TAR_MAGIC_OFFSET..)
            .is_some_and(|magic| magic.starts_with(b"ustar\0") || magic.starts_with(b"ustar  \0"))
}

/// Returns the start of a regular file or of stdin, without consuming it. A named pipe can be read
/// only once, so nothing is returned for it.
fn first_bytes(path: &Path) -> Vec<u8> {
    let mut start = Vec::new();
    if path == "-" {
        start.extend(io::stdin().lock().fill_buf().unwrap_or_default());
    } else if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(512).read_to_end(&mut start));
    }
    start
}

fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP_MAGIC) || start.starts_with(ZSTD_MAGIC)
}

/// Decompresses `source` if it is compressed.
fn decompress<'a>(source: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut source = BufReader::new(source);
    let start = source.fill_buf()?;
    ensure!(
        !start.starts_with(ZSTD_MAGIC),
        "it is compressed with zstd, which wasmlsm cannot read; save the image with gzip"
    );
    Ok(match start.starts_with(GZIP_MAGIC) {
        true => Box::new(MultiGzDecoder::new(source)),
        false => Box::new(source),
    })
}

/// Opens `path`, or stdin for `-`, as an uncompressed regular file, whose blobs can be read in any
/// order.
fn open_plain(path: &Path) -> Result<File> {
    let mut source = if path == "-" {
        decompress(io::stdin())?
    } else if path.is_file() && !is_compressed(&first_bytes(path)) {
        return Ok(File::open(path)?);
    } else {
        decompress(File::open(path)?)?
    };
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut source, &mut copy)?;
    copy.rewind()?;
    Ok(copy)
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let file = open_plain(path)?;
        let (mut by_name, mut by_digest, mut links) = (HashMap::new(), HashMap::new(), Vec::new());
        let mut scan = || -> io::Result<()> {
            for entry in tar::Archive::new(BufReader::new(&file)).entries()? {
                let mut entry = entry?;
                let name = path::absolute(Path::new("/"), &entry.path()?);
                if entry.header().entry_type().is_file() {
                    let (offset, mut hasher) = (entry.raw_file_position(), Sha256::new());
                    let blob = Blob { offset, size: io::copy(&mut entry, &mut hasher)? };
                    by_digest.insert(format!("sha256:{:x}", hasher.finalize()), blob);
                    by_name.insert(name, blob);
                } else if let Some(target) = entry.link_name()? {
                    // Docker stores a repeated layer as a symlink.
                    let target = path::absolute(name.parent().unwrap_or(&name), &target);
                    links.push((name, target));
                }
            }
            Ok(())
        };
        if let Err(error) = scan() {
            let error = printable(&error.to_string());
            bail!("it is not a complete tar file ({error}); save or copy the image again");
        }
        for (name, target) in links {
            by_name.remove(&name);
            let blob = by_name.get(&target).copied();
            by_name.extend(blob.map(|blob| (name, blob)));
        }
        Ok(Self { file, by_name, by_digest })
    }

    /// Returns the decompressed content of `blob`. Only one blob can be read at a time.
    pub fn read(&self, blob: Blob) -> Result<impl Read> {
        (&self.file).seek(SeekFrom::Start(blob.offset))?;
        decompress((&self.file).take(blob.size))
    }

    /// Finds the blob with `digest`, or else the one that is only named after it. A reader can then
    /// tell a damaged layer from a missing one.
    fn find(&self, digest: &str) -> Option<Blob> {
        let name = PathBuf::from(format!("/blobs/{}", digest.replacen(':', "/", 1)));
        self.by_digest.get(digest).or(self.by_name.get(&name)).copied()
    }

    fn json(&self, blob: Blob) -> Result<Value> {
        serde_json::from_reader(self.read(blob)?.take(MAX_DOCUMENT_SIZE))
            .context("a manifest or a configuration in it is damaged")
    }

    /// Returns every image. Most archives list their images twice, once for containerd and once for
    /// Docker. Both lists are read, because nothing makes them agree.
    pub fn images(&self) -> Result<Vec<Image>> {
        let mut images = self.oci_images()?;
        // Docker's list has no media types, so it shows a Spin application as an ordinary image.
        // Docker could not load that one, because a locked application is not a tar file.
        let spin_layers = images.iter().flat_map(|image| &image.spin_layers);
        let locked_apps = spin_layers.filter(|layer| Layer::is_application(&layer.media_type));
        let locked_apps = Vec::from_iter(locked_apps.filter_map(|layer| self.find(&layer.digest)));
        for image in self.docker_images()? {
            if !images.iter().any(|listed| listed.layers == image.layers)
                && !image.layers.iter().any(|layer| locked_apps.contains(layer))
            {
                images.push(image);
            }
        }
        ensure!(
            !images.is_empty(),
            "it contains no image; give an archive from `wasmlsm pack`, `docker save` or `ctr image \
             export`"
        );
        Ok(images)
    }

    fn oci_images(&self) -> Result<Vec<Image>> {
        let find = |descriptor: &Value| self.by_digest.get(descriptor["digest"].as_str()?).copied();
        let index = self.by_name.get(Path::new("/index.json"));
        let mut pending = Vec::from_iter(index.map(|index| (*index, None::<String>)));
        let (mut images, mut count) = (Vec::new(), 0);
        while let Some((blob, name)) = pending.pop() {
            count += 1;
            ensure!(count <= MAX_MANIFESTS, "it has more than {MAX_MANIFESTS} manifests");
            let document = self.json(blob)?;
            for manifest in items(&document["manifests"]).iter().rev() {
                let listed_name = manifest["annotations"][IMAGE_NAME_ANNOTATION].as_str();
                let name = name.clone().or(listed_name.map(String::from));
                // An archive may have only some of the platforms that its index lists.
                pending.extend(find(manifest).map(|blob| (blob, name)));
            }
            if document["config"].is_object() {
                let mut types = items(&document["layers"]).iter().map(|layer| &layer["mediaType"]);
                anyhow::ensure!(
                    !types.any(|kind| kind.as_str().is_some_and(|kind| kind.contains("erofs"))),
                    "it has an EROFS layer, which cannot be read here; export the image with tar layers"
                );
                let is_unpacked =
                    |layer: &&Value| layer["mediaType"].as_str().is_some_and(is_file_layer);
                let layers = items(&document["layers"]).iter().filter(is_unpacked).map(find);
                let config = self.json(find(&document["config"]).context(INCOMPLETE)?)?;
                let layers: Vec<_> = layers.collect::<Option<_>>().context(INCOMPLETE)?;
                // BuildKit stores its attestations as images for the platform unknown/unknown.
                if config["os"] != "unknown" || !layers.is_empty() {
                    let spin_layers = spin_layers(&document)?;
                    images.push(Image { name, config, layers, spin_layers });
                }
            }
        }
        Ok(images)
    }

    fn docker_images(&self) -> Result<Vec<Image>> {
        let Some(manifest) = self.by_name.get(Path::new("/manifest.json")) else {
            return Ok(Vec::new());
        };
        let find = |name: &Value| {
            let name = path::absolute(Path::new("/"), name.as_str().unwrap_or_default().as_ref());
            self.by_name.get(&name).copied().context(INCOMPLETE)
        };
        let image = |listed: &Value| {
            let mut layers = Vec::new();
            for name in items(&listed["Layers"]) {
                let (layer, mut start) = (find(name)?, Vec::new());
                // This list has no media types, so a Wasm layer is recognised by its first bytes.
                self.read(layer)?.take(4).read_to_end(&mut start)?;
                layers.extend((start != b"\0asm").then_some(layer));
            }
            let name = listed["RepoTags"][0].as_str().map(String::from);
            let config = self.json(find(&listed["Config"])?)?;
            Ok(Image { name, config, layers, spin_layers: Vec::new() })
        };
        items(&self.json(*manifest)?).iter().map(image).collect()
    }
}

impl Blobs for Archive {
    fn contains(&self, digest: &str) -> Result<bool> {
        Ok(self.find(digest).is_some())
    }

    fn read(&self, digest: &str, max_size: u64) -> Result<Option<Vec<u8>>> {
        let Some(Blob { offset, size }) = self.find(digest) else { return Ok(None) };
        ensure!(size <= max_size, "{} is too large", printable(digest));
        let mut bytes = vec![0; usize::try_from(size)?];
        self.file.read_exact_at(&mut bytes, offset).context(INCOMPLETE)?;
        Ok(Some(bytes))
    }
}

/// The layers of `manifest` if it is that of a Spin application, and otherwise none.
fn spin_layers(manifest: &Value) -> Result<Vec<Layer>> {
    let mut types = items(&manifest["layers"]).iter().filter_map(|it| it["mediaType"].as_str());
    match types.any(Layer::is_application) {
        true => Vec::deserialize(&manifest["layers"]).ok().context(INCOMPLETE),
        false => Ok(Vec::new()),
    }
}

/// Whether containerd unpacks a layer of this media type.
fn is_file_layer(media_type: &str) -> bool {
    ["application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs."]
        .iter()
        .any(|prefix| media_type.starts_with(prefix))
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
