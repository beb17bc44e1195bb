//! A container's image, through containerd: its digest and its Wasm layer.

mod client;
mod origin;

use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use client::Client;
use origin::Origin;
use serde::Deserialize;
use serde_json::Value;
use wasmlsm_engine::cache::Digest;

use crate::daemon::Containerd;

/// runwasi's, and that of the CNCF's Wasm artifact.
const WASM_LAYERS: [&str; 2] =
    ["application/vnd.bytecodealliance.wasm.component.layer.v0+wasm", "application/wasm"];
const LARGEST_MANIFEST: u64 = 4 << 20;
/// An index can name itself, or very many others.
const MOST_MANIFESTS: usize = 64;

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    media_type: String,
    pub digest: String,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Debug, Clone, Deserialize)]
struct Platform {
    architecture: String,
}

/// An index or a manifest.
#[derive(Deserialize)]
struct Document {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    #[serde(default)]
    layers: Vec<Descriptor>,
    config: Option<Descriptor>,
}

/// An image's Wasm layer, and the configuration in the same manifest.
pub struct Layer {
    pub blob: Descriptor,
    config: Option<Descriptor>,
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
    /// containerd is not called until something is asked, which for most tasks is never.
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

    /// The Wasm layer. Once it has been found, the container is pinned to this image.
    pub fn wasm_layer(&self) -> Result<&Layer> {
        if let Some(layer) = self.layer.get() {
            return Ok(layer);
        }
        let client = Client::connect(&self.containerd)?;
        let origin = self.origin(&client)?;
        let found = search(&client, &origin.digest, |Document { mut layers, config, .. }| {
            layers.retain(|layer| WASM_LAYERS.contains(&&*layer.media_type));
            let count = layers.len();
            ensure!(count <= 1, "its image has {count} Wasm layers; compose them into one");
            Ok(layers.pop().map(|blob| Layer { blob, config }))
        });
        let layer = found?
            .context("its image has no Wasm layer; check the image's entrypoint and the command")?;
        origin.pin(&client, &layer.blob.digest)?;
        Ok(self.layer.get_or_init(|| layer))
    }

    /// The command by which the image runs `layer`, if it has one.
    pub fn command_of(&self, layer: &Layer) -> Result<Option<String>> {
        let Some(config) = &layer.config else { return Ok(None) };
        let config = read_config(&Client::connect(&self.containerd)?, config)?;
        let first_word = |key| config["config"][key][0].as_str();
        Ok(first_word("Entrypoint").or(first_word("Cmd")).map(String::from))
    }

    /// The bytes of `layer`, which may be up to `max_size`.
    pub fn read(&self, layer: &Layer, max_size: u64) -> Result<Vec<u8>> {
        let bytes = Client::connect(&self.containerd)?.read(&layer.blob.digest, max_size)?;
        bytes.context("its Wasm layer is no longer in containerd; pull the image again")
    }

    /// The digest of the container's image. Its name may have been moved to another since, so the
    /// container's snapshot must be of this one's layers.
    pub fn proven_digest(&self) -> Result<String> {
        let client = Client::connect(&self.containerd)?;
        let origin = self.origin(&client)?;
        let parent = &origin.snapshot.as_ref().context("there is no snapshot")?.info.parent;
        let proof = search(&client, &origin.digest, |manifest| {
            let Some(config) = manifest.config else { return Ok(None) };
            Ok((chain_id(&read_config(&client, &config)?)? == *parent).then_some(()))
        });
        proof?.map(|()| origin.digest.clone()).context("the container is of another image")
    }
}

fn read_config(client: &Client<'_>, config: &Descriptor) -> Result<Value> {
    let failed = || format!("its image's configuration {} cannot be read", config.digest);
    let text = client.read(&config.digest, LARGEST_MANIFEST)?.with_context(failed)?;
    serde_json::from_slice(&text).with_context(failed)
}

/// The name of the snapshot in which containerd has unpacked the layers of `config`.
fn chain_id(config: &Value) -> Result<String> {
    let layers = config["rootfs"]["diff_ids"].as_array().into_iter().flatten();
    let mut layers = layers.filter_map(Value::as_str);
    let first = layers.next().unwrap_or_default().to_owned();
    layers.try_fold(first, |chain, next| {
        Ok(Digest::of(format!("{chain} {next}").as_bytes())?.to_string())
    })
}

/// The first thing that `pick` finds in a manifest at or beneath `top`, those for Wasm first.
fn search<T>(
    client: &Client<'_>,
    top: &str,
    pick: impl Fn(Document) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut pending = vec![top.to_owned()];
    for _ in 0..MOST_MANIFESTS {
        let Some(digest) = pending.pop() else { break };
        // Only the platform that was pulled is on the node.
        let Some(text) = client.read(&digest, LARGEST_MANIFEST)? else { continue };
        let mut document: Document = serde_json::from_slice(&text)
            .with_context(|| format!("the manifest {digest} cannot be read"))?;
        let mut manifests = std::mem::take(&mut document.manifests);
        if let Some(found) = pick(document)? {
            return Ok(Some(found));
        }
        manifests.reverse();
        manifests.sort_by_key(|manifest| {
            manifest.platform.as_ref().is_some_and(|platform| platform.architecture == "wasm")
        });
        pending.extend(manifests.into_iter().map(|manifest| manifest.digest));
    }
    Ok(None)
}
