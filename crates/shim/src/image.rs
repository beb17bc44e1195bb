//! A container's image, through containerd: its digest and its Wasm layer.

use anyhow::{Context, Result, bail, ensure};
use containerd_client::services::v1::containers_client::ContainersClient;
use containerd_client::services::v1::content_client::ContentClient;
use containerd_client::services::v1::images_client::ImagesClient;
use containerd_client::services::v1::{GetContainerRequest, GetImageRequest, ReadContentRequest};
use containerd_client::tonic::transport::Channel;
use containerd_client::tonic::{Request, Status};
use serde::Deserialize;
use tokio::runtime::{Builder, Runtime};

use crate::daemon::Containerd;

/// runwasi's, and that of the CNCF's Wasm artifact.
const WASM_LAYERS: [&str; 2] =
    ["application/vnd.bytecodealliance.wasm.component.layer.v0+wasm", "application/wasm"];
const LARGEST_MANIFEST: u64 = 4 << 20;
/// An index can name itself, or very many others.
const MOST_MANIFESTS: usize = 64;
const MISSING: &str = "the container has no such file";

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
}

pub struct Image<'a> {
    namespace: &'a str,
    channel: Channel,
    runtime: Runtime,
}

impl<'a> Image<'a> {
    pub fn connect(containerd: &'a Containerd) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let channel = runtime.block_on(containerd_client::connect(&containerd.address));
        let channel = channel
            .with_context(|| format!("{MISSING}, and containerd does not answer for its image"))?;
        Ok(Self { namespace: &containerd.namespace, channel, runtime })
    }

    fn request<T>(&self, message: T) -> Result<Request<T>> {
        let mut request = Request::new(message);
        request.metadata_mut().insert("containerd-namespace", self.namespace.parse()?);
        Ok(request)
    }

    pub fn wasm_layer(&self, container: &str) -> Result<Descriptor> {
        let mut pending = vec![self.target(container)?];
        for _ in 0..MOST_MANIFESTS {
            let Some(next) = pending.pop() else { break };
            // Only the platform that was pulled is on the node.
            let Ok(text) = self.read(&next, LARGEST_MANIFEST) else { continue };
            let Document { mut manifests, mut layers } = serde_json::from_slice(&text)
                .with_context(|| format!("cannot read the manifest {}", next.digest))?;
            layers.retain(|layer| WASM_LAYERS.contains(&&*layer.media_type));
            ensure!(
                layers.len() <= 1,
                "its image has {} Wasm layers; compose them into one",
                layers.len()
            );
            if let Some(layer) = layers.pop() {
                return Ok(layer);
            }
            manifests.reverse();
            manifests.sort_by_key(|own| {
                own.platform.as_ref().is_some_and(|own| own.architecture == "wasm")
            });
            pending.extend(manifests);
        }
        bail!(
            "{MISSING}, and its image has no Wasm layer; check the image's entrypoint and the command"
        )
    }

    /// The index or the manifest that the image's name stands for.
    pub fn target(&self, container: &str) -> Result<Descriptor> {
        let request = self.request(GetContainerRequest { id: container.into() })?;
        let found = self
            .runtime
            .block_on(ContainersClient::new(self.channel.clone()).get(request))
            .map_err(said)?;
        let name =
            found.into_inner().container.map(|container| container.image).unwrap_or_default();
        ensure!(
            !name.is_empty(),
            "{MISSING}; check the command. If the image has a Wasm layer instead, this client does not \
             tell the runtime which image it runs (Docker before 28 does not): put the module in the \
             image's file system"
        );
        let request = self.request(GetImageRequest { name: name.clone() })?;
        let found = self
            .runtime
            .block_on(ImagesClient::new(self.channel.clone()).get(request))
            .map_err(said);
        let found = found.with_context(|| {
            format!("{MISSING}, and its image {name} cannot be searched for a Wasm layer")
        })?;
        let target = found
            .into_inner()
            .image
            .and_then(|image| image.target)
            .context("the image is empty")?;
        let size = target.size.try_into()?;
        Ok(Descriptor {
            media_type: target.media_type,
            digest: target.digest,
            size,
            platform: None,
        })
    }

    pub fn read(&self, blob: &Descriptor, most: u64) -> Result<Vec<u8>> {
        let request =
            self.request(ReadContentRequest { digest: blob.digest.clone(), ..Default::default() })?;
        self.runtime.block_on(async {
            let mut parts = ContentClient::new(self.channel.clone())
                .read(request)
                .await
                .map_err(said)?
                .into_inner();
            let mut bytes = Vec::new();
            while let Some(part) = parts.message().await.map_err(said)? {
                bytes.extend(part.data);
                ensure!(bytes.len() as u64 <= most, "{} is too large", blob.digest);
            }
            Ok(bytes)
        })
    }
}

fn said(status: Status) -> anyhow::Error {
    anyhow::anyhow!("containerd says: {}", status.message())
}
