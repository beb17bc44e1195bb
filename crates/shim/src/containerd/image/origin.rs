//! Determines which image a container was created from.
//!
//! containerd records only the image's name, which can be moved to another image at any time, and a
//! Wasm layer is not part of the container's snapshot. The container's first task therefore pins
//! the image's digest in a label of the snapshot.
//!
//! The snapshot is used because it lives as long as the container under every client. The
//! container's own record would not do: Docker replaces it at each start, and an image can set its
//! labels.

use anyhow::{Context, Result, ensure};
use containerd_client::services::v1::{Container, Image};
use serde_json::Value;

use super::client::{Client, Snapshot};

/// containerd's garbage collector keeps the content that a label with this prefix names.
const PIN_LABEL: &str = "containerd.io/gc.ref.content.wasmlsm-image";
const CRI_METADATA: &str = "io.cri-containerd.container.metadata";

/// The image that a container was created from.
#[derive(Clone)]
pub struct Origin {
    /// The digest of the image's index or manifest.
    pub digest: String,
    pub snapshot: Option<Snapshot>,
    /// This is set if the digest comes from a name that has been pulled or tagged since the
    /// container was created.
    updated_name: Option<UpdatedName>,
}

#[derive(Clone)]
struct UpdatedName {
    name: String,
    /// The values of the container's labels, which were set when it was created.
    label_values: Vec<String>,
}

impl Origin {
    pub fn find(client: &Client<'_>, id: &str) -> Result<Self> {
        let container = client.container(id)?;
        let snapshot = client.snapshot(&container)?;
        let info = snapshot.as_ref().map(|snapshot| &snapshot.info);
        if let Some(digest) = info.and_then(|info| info.labels.get(PIN_LABEL)).cloned() {
            return Ok(Self { digest, snapshot, updated_name: None });
        }

        let name = &container.image;
        ensure!(
            !name.is_empty(),
            "the client does not tell the runtime which image it runs (Docker 26 does not); check \
             the command, and if the image has a Wasm layer, put the module in the image's file system"
        );
        let created = info.map_or(container.created_at, |info| info.created_at);
        let is_older = |image: &Image| {
            image.updated_at.zip(created).is_some_and(|(updated, created)| {
                (updated.seconds, updated.nanos) <= (created.seconds, created.nanos)
            })
        };
        let named = client.image(name)?;
        let (image, updated_name) = if named.as_ref().is_some_and(is_older) {
            (named, None)
        } else if let Some(image_id) = cri_image_id(&container)? {
            (client.image(&image_id)?, None)
        } else {
            let label_values = container.labels.values().cloned().collect();
            (named, Some(UpdatedName { name: name.clone(), label_values }))
        };
        let target = image.and_then(|image| image.target);
        let target = target.with_context(|| format!("its image {name} has been removed"))?;
        Ok(Self { digest: target.digest, snapshot, updated_name })
    }

    /// Records this image as the image of every later task of the container. `layer` is the digest
    /// of its Wasm layer, or of its locked Spin application.
    pub fn pin(&self, client: &Client<'_>, layer: &str) -> Result<()> {
        // Pulling the same image again also updates the name. A label of the container can prove
        // that the layer is unchanged: `wasmlsm pack` and Spin state the layer's digest in a label of
        // the image, and ctr and nerdctl copy that label.
        if let Some(UpdatedName { name, label_values }) = &self.updated_name {
            ensure!(
                label_values.iter().any(|value| value == layer || *value == self.digest),
                "the name {name} has been pulled or tagged since the container was created, so its \
                 Wasm layer may be that of another image; create the container again"
            );
        }
        match &self.snapshot {
            Some(snapshot) if !snapshot.info.labels.contains_key(PIN_LABEL) => client
                .label(snapshot, PIN_LABEL, &self.digest)
                .context("its image cannot be pinned to the container's snapshot"),
            _ => Ok(()),
        }
    }
}

/// Returns the image id that the CRI has recorded for the container. The CRI also registers that id
/// as a name of the image.
fn cri_image_id(container: &Container) -> Result<Option<String>> {
    let Some(metadata) = container.extensions.get(CRI_METADATA) else { return Ok(None) };
    let metadata: Value = serde_json::from_slice(&metadata.value)
        .context("the CRI's record of the container cannot be read")?;
    Ok(metadata["Metadata"]["ImageRef"].as_str().map(String::from))
}
