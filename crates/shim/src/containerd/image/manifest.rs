//! Searches an image's index and manifests, whose contents are untrusted.

use anyhow::{Context, Result, ensure};
use oci_spec::image::{Arch, Descriptor, ImageIndex, ImageManifest};
use serde::Deserialize;
use wasmlsm_engine::cache::Digest;

/// The media types of a Wasm layer: that of runwasi, and that of the CNCF's Wasm artifact.
const WASM_LAYERS: [&str; 2] =
    ["application/vnd.bytecodealliance.wasm.component.layer.v0+wasm", "application/wasm"];
/// The search stops after this many documents, because an index can list very many others.
const MAX_MANIFESTS: usize = 64;

#[derive(Deserialize)]
#[serde(untagged, expecting = "it is neither an image index nor an image manifest")]
enum Document {
    Index(Box<ImageIndex>),
    Manifest(Box<ImageManifest>),
}

/// An image's Wasm layer, and the configuration that the same manifest names.
pub struct Layer {
    pub blob: Descriptor,
    pub(super) config: Descriptor,
}

/// The Wasm that an image has in layers, as opposed to files.
pub enum Content {
    Layer(Box<Layer>),
    Spin(Box<ImageManifest>),
}

/// Returns the first result of `pick` for a manifest at or beneath the digest `top`. Manifests for
/// the `wasm` architecture are tried first. `read` returns a blob, or `None` if the node lacks it.
pub fn search<T>(
    top: &str,
    read: impl Fn(&str) -> Result<Option<Vec<u8>>>,
    pick: impl Fn(&ImageManifest) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut pending = vec![top.to_owned()];
    for _ in 0..MAX_MANIFESTS {
        let Some(digest) = pending.pop() else { break };
        // The node has only the manifest of the platform that was pulled.
        let Some(text) = read(&digest)? else { continue };
        let document = serde_json::from_slice(&text)
            .with_context(|| format!("the manifest {digest} cannot be read"))?;
        match document {
            Document::Manifest(manifest) => {
                if let Some(found) = pick(&manifest)? {
                    return Ok(Some(found));
                }
            }
            Document::Index(index) => {
                // `pending` is a stack, so what is to be tried first goes last.
                let mut manifests = Vec::from_iter(index.manifests().iter().rev());
                manifests.sort_by_key(|manifest| {
                    let platform = manifest.platform().as_ref();
                    platform.is_some_and(|platform| *platform.architecture() == Arch::Wasm)
                });
                pending.extend(manifests.iter().map(|manifest| manifest.digest().to_string()));
            }
        }
    }
    Ok(None)
}

/// Returns the Spin application or the Wasm layer of `manifest`, if it has either.
pub fn content(manifest: &ImageManifest) -> Result<Option<Content>> {
    let mut types = manifest.layers().iter().map(|layer| layer.media_type().as_ref());
    if types.any(wasmlsm_spin::Layer::is_application) {
        return Ok(Some(Content::Spin(manifest.clone().into())));
    }
    Ok(wasm_layer(manifest)?.map(|layer| Content::Layer(layer.into())))
}

fn wasm_layer(manifest: &ImageManifest) -> Result<Option<Layer>> {
    let is_wasm = |layer: &&Descriptor| WASM_LAYERS.contains(&layer.media_type().as_ref());
    let mut layers = Vec::from_iter(manifest.layers().iter().filter(is_wasm));
    let count = layers.len();
    ensure!(count <= 1, "its image has {count} Wasm layers; compose them into one");
    Ok(layers.pop().map(|blob| Layer { blob: blob.clone(), config: manifest.config().clone() }))
}

/// Returns the chain id of layers with these `diff_ids`. containerd names the snapshot in which it
/// has unpacked the layers after that id.
pub fn chain_id(diff_ids: &[String]) -> Result<String> {
    let Some((first, rest)) = diff_ids.split_first() else { return Ok(String::new()) };
    rest.iter().try_fold(first.clone(), |chain, next| {
        Ok(Digest::of(format!("{chain} {next}").as_bytes())?.to_string())
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn digest(number: usize) -> String {
        format!("sha256:{number:064}")
    }

    fn descriptor(media_type: &str, number: usize) -> Value {
        json!({ "mediaType": media_type, "digest": digest(number), "size": 1 })
    }

    fn index(entries: &[(usize, &str)]) -> Value {
        let entry = |(number, architecture): &(usize, &str)| {
            let mut entry = descriptor("application/vnd.oci.image.manifest.v1+json", *number);
            entry["platform"] = json!({ "os": "wasip1", "architecture": architecture });
            entry
        };
        json!({ "schemaVersion": 2, "manifests": Vec::from_iter(entries.iter().map(entry)) })
    }

    fn manifest(media_type: &str, layers: &[usize]) -> Value {
        let layers = Vec::from_iter(layers.iter().map(|number| descriptor(media_type, *number)));
        let config = descriptor("application/vnd.wasm.config.v0+json", 99);
        json!({ "schemaVersion": 2, "config": config, "layers": layers })
    }

    /// Searches from the first of `blobs`, each of which has its index as its digest.
    fn layer_in(blobs: &[Value]) -> Result<Option<String>> {
        let read = |wanted: &str| {
            let found = (0..blobs.len()).find(|number| digest(*number) == wanted);
            Ok(found.map(|number| blobs[number].to_string().into_bytes()))
        };
        Ok(search(&digest(0), read, wasm_layer)?.map(|layer| layer.blob.digest().to_string()))
    }

    #[test]
    fn the_manifest_for_wasm_is_preferred_and_one_that_was_not_pulled_is_skipped() {
        let blobs = [
            index(&[(1, "amd64"), (50, "wasm"), (2, "wasm")]),
            manifest("application/wasm", &[10]),
            manifest("application/wasm", &[20]),
        ];
        assert_eq!(layer_in(&blobs).unwrap(), Some(digest(20)));
    }

    #[test]
    fn an_ordinary_layer_is_no_wasm_layer_and_two_wasm_layers_are_refused() {
        let ordinary = manifest("application/vnd.docker.image.rootfs.diff.tar.gzip", &[10]);
        assert_eq!(layer_in(&[ordinary]).unwrap(), None);
        let error = layer_in(&[manifest("application/wasm", &[10, 11])]).unwrap_err();
        assert!(error.to_string().contains("2 Wasm layers"));
    }

    #[test]
    fn an_index_that_lists_itself_ends_the_search() {
        assert_eq!(layer_in(&[index(&[(0, "wasm")])]).unwrap(), None);
    }

    #[test]
    fn a_chain_id_depends_on_the_order_of_the_layers() {
        let chain = |layers: [usize; 2]| chain_id(&layers.map(digest)).unwrap();
        assert_eq!(chain_id(&[digest(1)]).unwrap(), digest(1));
        assert_ne!(chain([1, 2]), chain([2, 1]));
    }
}
