//! A container's image, through containerd: its digest and its Wasm layer.

use anyhow::{Context, Result, ensure};
use containerd_client::services::v1::containers_client::ContainersClient;
use containerd_client::services::v1::content_client::ContentClient;
use containerd_client::services::v1::images_client::ImagesClient;
use containerd_client::services::v1::snapshots::StatSnapshotRequest;
use containerd_client::services::v1::snapshots::snapshots_client::SnapshotsClient;
use containerd_client::services::v1::{
    Container, GetContainerRequest, GetImageRequest, ReadContentRequest,
};
use containerd_client::tonic::transport::Channel;
use containerd_client::tonic::{Request, Status};
use serde::Deserialize;
use tokio::runtime::{Builder, Runtime};
use wasmlsm_engine::cache::Digest;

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
    config: Option<Descriptor>,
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
        let found = self.search(self.target(&self.container(container)?)?, |mut manifest| {
            manifest.layers.retain(|layer| WASM_LAYERS.contains(&&*layer.media_type));
            let count = manifest.layers.len();
            ensure!(count <= 1, "its image has {count} Wasm layers; compose them into one");
            Ok(manifest.layers.pop())
        });
        found?.with_context(|| format!("{MISSING}, and its image has no Wasm layer; check the image's entrypoint and the command"))
    }

    /// The digest of the container's image. Its name may have been moved to another since, so the
    /// container's snapshot must be of this one's layers.
    pub fn proven_digest(&self, container: &str) -> Result<String> {
        let container = self.container(container)?;
        let target = self.target(&container)?;
        let request = self.request(StatSnapshotRequest {
            snapshotter: container.snapshotter,
            key: container.snapshot_key,
        })?;
        let snapshot = self
            .runtime
            .block_on(SnapshotsClient::new(self.channel.clone()).stat(request))
            .map_err(said)?;
        let parent = snapshot.into_inner().info.context("there is no snapshot")?.parent;
        let proof = self.search(target.clone(), |manifest| {
            let Some(config) = manifest.config else { return Ok(None) };
            let config: serde_json::Value =
                serde_json::from_slice(&self.read(&config, LARGEST_MANIFEST)?)?;
            let layers = config["rootfs"]["diff_ids"]
                .as_array()
                .into_iter()
                .flatten()
                .filter_map(|id| id.as_str());
            let link = |chain: String, next| {
                Digest::of(format!("{chain} {next}").as_bytes())
                    .map(|own| own.to_string())
                    .unwrap_or_default()
            };
            Ok((layers.map(String::from).reduce(link).unwrap_or_default() == parent).then_some(()))
        });
        proof?.map(|()| target.digest).context("the container is of another image")
    }

    /// The first thing that `pick` finds in a manifest at or beneath `top`, those for Wasm first.
    fn search<T>(
        &self,
        top: Descriptor,
        pick: impl Fn(Document) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let mut pending = vec![top];
        for _ in 0..MOST_MANIFESTS {
            let Some(next) = pending.pop() else { break };
            // Only the platform that was pulled is on the node.
            let Ok(text) = self.read(&next, LARGEST_MANIFEST) else { continue };
            let mut document: Document = serde_json::from_slice(&text)
                .with_context(|| format!("cannot read the manifest {}", next.digest))?;
            let mut manifests = std::mem::take(&mut document.manifests);
            if let Some(found) = pick(document)? {
                return Ok(Some(found));
            }
            manifests.reverse();
            manifests.sort_by_key(|own| {
                own.platform.as_ref().is_some_and(|own| own.architecture == "wasm")
            });
            pending.extend(manifests);
        }
        Ok(None)
    }

    fn container(&self, id: &str) -> Result<Container> {
        let request = self.request(GetContainerRequest { id: id.into() })?;
        let found = self
            .runtime
            .block_on(ContainersClient::new(self.channel.clone()).get(request))
            .map_err(said)?;
        Ok(found.into_inner().container.unwrap_or_default())
    }

    /// The index or the manifest that the name of the container's image stands for.
    fn target(&self, container: &Container) -> Result<Descriptor> {
        let name = &container.image;
        ensure!(
            !name.is_empty(),
            "{MISSING}; check the command. If the image has a Wasm layer instead, this client does not \
             tell the runtime which image it runs (Docker 26 does not): put the module in the image's \
             file system"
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
