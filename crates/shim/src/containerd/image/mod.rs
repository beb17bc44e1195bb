//! Asks containerd about a container's image: its digest, and its Wasm layer or Spin application.

mod client;
mod manifest;
mod origin;

use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use client::Client;
use manifest::Content;
pub use manifest::Layer;
use oci_spec::image::{Config, Descriptor, ImageManifest, RootFs};
use origin::Origin;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::identity::Containerd;

const MAX_MANIFEST_SIZE: u64 = 4 << 20;

/// `ImageConfiguration` would refuse a Wasm artifact's configuration, which has no `rootfs`.
#[derive(Deserialize)]
struct WithConfig {
    config: Option<Config>,
}

/// One task's image. Its name is resolved at most once, so the task's admission, its init and its
/// exec'd processes all see the same image.
pub struct Image {
    containerd: Containerd,
    container: String,
    origin: OnceLock<Origin>,
    layer: OnceLock<Layer>,
}

impl Image {
    /// This does not call containerd yet. Most tasks never need to know their image.
    pub fn of(containerd: &Containerd, container: &str) -> Self {
        let (origin, layer) = Default::default();
        Self { containerd: containerd.clone(), container: container.into(), origin, layer }
    }

    fn origin(&self, client: &Client<'_>) -> Result<&Origin> {
        if let Some(origin) = self.origin.get() {
            return Ok(origin);
        }
        let origin = Origin::find(client, &self.container)?;
        Ok(self.origin.get_or_init(|| origin))
    }

    /// Returns the image's Wasm layer. Finding it pins the container to this image.
    pub fn wasm_layer(&self) -> Result<&Layer> {
        if let Some(layer) = self.layer.get() {
            return Ok(layer);
        }
        let client = Client::connect(&self.containerd)?;
        self.find_content(&client)?;
        match self.layer.get() {
            Some(layer) => Ok(layer),
            None => {
                bail!("its image has no Wasm layer; check the image's entrypoint and the command")
            }
        }
    }

    /// Searches the image's manifests. A Wasm layer is pinned and kept, and the manifest of a Spin
    /// application is returned.
    fn find_content(&self, client: &Client<'_>) -> Result<Option<Box<ImageManifest>>> {
        let origin = self.origin(client)?;
        let read = |digest: &str| client.read(digest, MAX_MANIFEST_SIZE);
        match manifest::search(&origin.digest, read, manifest::content)? {
            Some(Content::Spin(manifest)) => return Ok(Some(manifest)),
            Some(Content::Layer(layer)) => {
                origin.pin(client, layer.blob.digest().as_ref())?;
                self.layer.get_or_init(|| *layer);
            }
            None => {}
        }
        Ok(None)
    }

    /// Returns the Spin application and the image's digest, and pins the container to this image.
    ///
    /// An image that cannot be found is no error here. The task then fails for its missing command,
    /// and [`Self::wasm_layer`] gives the reason.
    pub fn spin_image(&self) -> Result<Option<(wasmlsm_spin::Image, String)>> {
        let found = Client::connect(&self.containerd)
            .and_then(|client| Ok((self.find_content(&client)?, client)))
            .inspect_err(|error| log::info!("task {}: {error:#}", self.container));
        let Ok((Some(manifest), client)) = found else { return Ok(None) };
        let layer = |layer: &Descriptor| wasmlsm_spin::Layer {
            media_type: layer.media_type().to_string(),
            digest: layer.digest().to_string(),
            size: layer.size(),
        };
        let layers = manifest.layers().iter().map(layer).collect();
        // Only known fields are kept, because arbitrary JSON can take far more memory than its text.
        let WithConfig { config } = read_config(&client, manifest.config())?;
        let config = serde_json::json!({ "config": config });
        let image = wasmlsm_spin::Image::open(layers, &config, &client)?;
        let origin = self.origin(&client)?;
        origin.pin(&client, image.digest())?;
        Ok(Some((image, origin.digest.clone())))
    }

    /// Connects to the store that has the image's layers.
    pub fn content_store(&self) -> Result<impl wasmlsm_spin::Blobs> {
        Client::connect(&self.containerd)
    }

    /// Returns the command with which the image runs `layer`, if the image names one.
    pub fn command_of(&self, layer: &Layer) -> Result<Option<String>> {
        let WithConfig { config } =
            read_config(&Client::connect(&self.containerd)?, &layer.config)?;
        let config = config.unwrap_or_default();
        Ok(config.entrypoint().iter().chain(config.cmd()).flatten().next().cloned())
    }

    /// Reads `layer`, and fails if it has more than `max_size` bytes.
    pub fn read(&self, layer: &Layer, max_size: u64) -> Result<Vec<u8>> {
        let bytes =
            Client::connect(&self.containerd)?.read(layer.blob.digest().as_ref(), max_size)?;
        bytes.context("its Wasm layer is no longer in containerd; pull the image again")
    }

    /// Returns the digest of the container's image, after checking that the container's snapshot is
    /// made of that image's layers. The image's name could have been moved to another image.
    pub fn proven_digest(&self) -> Result<String> {
        #[derive(Deserialize)]
        struct WithRootFs {
            rootfs: Option<RootFs>,
        }
        let client = Client::connect(&self.containerd)?;
        let origin = self.origin(&client)?;
        let parent = &origin.snapshot.as_ref().context("there is no snapshot")?.info.parent;
        let read = |digest: &str| client.read(digest, MAX_MANIFEST_SIZE);
        let proof = manifest::search(&origin.digest, read, |manifest| {
            let WithRootFs { rootfs } = read_config(&client, manifest.config())?;
            let chain_id = manifest::chain_id(rootfs.unwrap_or_default().diff_ids())?;
            Ok((chain_id == *parent).then_some(()))
        });
        proof?.map(|()| origin.digest.clone()).context("the container is of another image")
    }
}

fn read_config<T: DeserializeOwned>(client: &Client<'_>, config: &Descriptor) -> Result<T> {
    let failed = || format!("its image's configuration {} cannot be read", config.digest());
    let text = client.read(config.digest().as_ref(), MAX_MANIFEST_SIZE)?.with_context(failed)?;
    serde_json::from_slice(&text).with_context(failed)
}
