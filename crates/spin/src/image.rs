//! Finds the layers of a Spin image, and checks each against its digest as it is read.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use crate::locked::LockedApp;
use crate::text::printable;
use crate::variables;

const APPLICATION_TYPE: &str = "application/vnd.fermyon.spin.application.v1+config";
const BUNDLE_TYPE: &str = "application/vnd.wasm.content.bundle.v1.tar+gzip";
/// The label in which the image's configuration states the digest of the locked application.
const DIGEST_LABEL: &str = "com.fermyon.spin.lockedAppDigest";
const MAX_LOCKED_APP_SIZE: u64 = 16 << 20;
const MAX_LAYER_SIZE: u64 = 512 << 20;
const MAX_IMAGE_SIZE: u64 = 4 << 30;

/// The store that has an image's layers: containerd's content store, or an image archive.
pub trait Blobs {
    /// Whether the store has a blob under `digest`.
    fn contains(&self, digest: &str) -> Result<bool>;

    /// Returns what is stored under `digest`, or `None` if nothing is. Fails if it has more than
    /// `max_size` bytes.
    fn read(&self, digest: &str, max_size: u64) -> Result<Option<Vec<u8>>>;
}

/// One entry in the `layers` of an image's manifest.
#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
#[allow(missing_docs)]
pub struct Layer {
    pub media_type: String,
    pub digest: String,
    pub size: u64,
}

/// The image of a Spin application.
#[derive(Debug)]
pub struct Image {
    layers: Vec<Layer>,
    digest: String,
    pub(crate) locked: LockedApp,
}

impl Layer {
    /// Whether a layer of `media_type` is a locked application, which makes its image a Spin image.
    pub fn is_application(media_type: &str) -> bool {
        media_type == APPLICATION_TYPE
    }

    pub(crate) fn read(&self, blobs: &dyn Blobs) -> Result<Vec<u8>> {
        let is_application = Self::is_application(&self.media_type);
        let max_size = if is_application { MAX_LOCKED_APP_SIZE } else { MAX_LAYER_SIZE };
        let name = printable(&self.digest);
        ensure!(
            self.size <= max_size,
            "the layer {name} is over the limit of {} MiB; make it smaller",
            max_size >> 20
        );
        let bytes = blobs.read(&self.digest, max_size)?.with_context(|| self.missing())?;
        check_digest(&bytes, &self.digest).with_context(|| format!("the layer {name}"))?;
        ensure!(
            bytes.len() as u64 == self.size,
            "the layer {name} does not have the size that the manifest states; push the image again"
        );
        Ok(bytes)
    }

    fn missing(&self) -> String {
        format!("the layer {} is missing; pull or save the image again", printable(&self.digest))
    }
}

impl Image {
    /// Reads the locked application of the image that has `layers` and the configuration `config`.
    pub fn open(layers: Vec<Layer>, config: &Value, blobs: &dyn Blobs) -> Result<Self> {
        ensure!(
            layers.iter().map(|layer| layer.size).fold(0, u64::saturating_add) <= MAX_IMAGE_SIZE,
            "the image is over the limit of {} GiB; put large files in a volume",
            MAX_IMAGE_SIZE >> 30
        );
        let mut found = layers.iter().filter(|layer| Layer::is_application(&layer.media_type));
        let (Some(layer), None) = (found.next(), found.next()) else {
            anyhow::bail!("the image must have exactly one locked application; push it again");
        };
        // The CRI identifies an image by the digest of its configuration. Only this label ties that
        // to the application, so without the check one image could pass itself off as another.
        ensure!(
            config["config"]["Labels"][DIGEST_LABEL].as_str().is_none_or(|it| it == layer.digest),
            "the label {DIGEST_LABEL} is not the digest of the image's locked application; push \
             the image again"
        );
        let (digest, mut locked) = (layer.digest.clone(), LockedApp::parse(&layer.read(blobs)?)?);
        let lists = fields(config, "config").flat_map(|config| fields(config, "Env"));
        let environment = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        variables::set_defaults(&mut locked.variables, environment);
        Ok(Self { layers, digest, locked })
    }

    /// The digest of the locked application, which in turn has the digests of all other content.
    pub fn digest(&self) -> &str {
        &self.digest
    }

    /// Fails unless the Wasm with `digest` is there. Code in a cache must not hide that it is not.
    pub fn check_wasm(&self, digest: &str, blobs: &dyn Blobs) -> Result<()> {
        let layer = self.wasm_layer(digest)?;
        ensure!(blobs.contains(&layer.digest)?, layer.missing());
        Ok(())
    }

    /// Returns the Wasm with `digest`.
    pub fn read_wasm(&self, digest: &str, blobs: &dyn Blobs) -> Result<Vec<u8>> {
        self.wasm_layer(digest)?.read(blobs)
    }

    fn wasm_layer(&self, digest: &str) -> Result<&Layer> {
        self.layers.iter().find(|layer| layer.digest == digest).with_context(|| {
            let digest = printable(digest);
            format!("its layer {digest} is missing from the image; push the image again")
        })
    }

    /// The layers that are archives of many files, and then all the others.
    pub(crate) fn bundles_and_other_layers(&self) -> (Vec<&Layer>, Vec<&Layer>) {
        self.layers.iter().partition(|layer| layer.media_type == BUNDLE_TYPE)
    }
}

/// The fields of `object` that containerd reads as `name`. Like any Go program, it ignores case.
fn fields<'a>(object: &'a Value, name: &'static str) -> impl Iterator<Item = &'a Value> {
    let all = object.as_object().into_iter().flatten();
    all.filter(move |(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// Formats a finished hash as an OCI digest.
pub(crate) fn digest_of(hasher: Sha256) -> String {
    format!("sha256:{:x}", hasher.finalize())
}

/// Fails unless `bytes` have the digest `expected`.
pub(crate) fn check_digest(bytes: &[u8], expected: &str) -> Result<()> {
    let actual = digest_of(Sha256::new_with_prefix(bytes));
    ensure!(
        actual == expected,
        "its content has the wrong digest, {actual}; push or pull the image again"
    );
    Ok(())
}
