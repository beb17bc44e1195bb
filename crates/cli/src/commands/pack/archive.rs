//! Writes an OCI image layout as a tar file, which Docker can load too.

use std::collections::HashMap;
use std::io::{self, Cursor, Read, Seek, Write};

use anyhow::Result;
use oci_spec::distribution::Reference;
use oci_spec::image::{
    ANNOTATION_REF_NAME, Arch, Config, Descriptor, Digest, ImageConfigurationBuilder,
    ImageIndexBuilder, ImageManifestBuilder, MediaType, OciLayoutBuilder, Os, PlatformBuilder,
    RootFsBuilder, SCHEMA_VERSION,
};
use serde::Serialize;
use serde_json::json;
use sha2::{Digest as _, Sha256};

use super::rootfs::{Owner, RootFs, header};
use crate::support::runtime_names::IMAGE_NAME_ANNOTATION;

const WASM_LAYER: &str = "application/vnd.bytecodealliance.wasm.component.layer.v0+wasm";
/// The label that puts the digest of the module's layer into the image configuration. Clients
/// identify an image by the digest of its configuration, which must therefore differ whenever the
/// module does.
const LAYER_LABEL: &str = "io.wasmlsm.layer";

/// The contents of an image. At least one of its two layers is present.
pub struct Image<'a> {
    pub reference: &'a Reference,
    pub process: Config,
    pub rootfs: Option<&'a RootFs>,
    pub wasm_layer: Option<&'a [u8]>,
}

impl Image<'_> {
    /// Writes the archive to `out`. `scratch` is an empty file in which the root file system's layer
    /// is kept until its digest is known.
    pub fn write(self, out: impl Write, mut scratch: impl Read + Write + Seek) -> Result<()> {
        let Self { reference, mut process, rootfs, wasm_layer } = self;
        let mut archive = Archive(tar::Builder::new(out));
        let mut layers = Vec::new();
        if let Some(rootfs) = rootfs {
            rootfs.write(&mut scratch)?;
            layers.push(archive.add_blob(MediaType::ImageLayer, scratch)?);
        }
        // containerd expects a diff id for each layer that it unpacks, and it never unpacks a Wasm
        // layer.
        let diff_ids = Vec::from_iter(layers.iter().map(|layer| layer.digest().to_string()));
        let (os, architecture) = match wasm_layer {
            Some(module) => {
                layers.push(archive.add_blob(WASM_LAYER.into(), Cursor::new(module))?);
                (Os::from("wasip1"), Arch::Wasm)
            }
            None => (Os::Linux, Arch::default()),
        };

        let label = |layer: &Descriptor| [(LAYER_LABEL.into(), layer.digest().to_string())].into();
        process.set_labels(layers.last().map(label));
        let config = ImageConfigurationBuilder::default()
            .os(os.clone())
            .architecture(architecture.clone())
            .config(process)
            .rootfs(RootFsBuilder::default().typ("layers").diff_ids(diff_ids).build()?)
            .build()?;
        let config = archive.add_blob(MediaType::ImageConfig, to_sorted_json(&config)?)?;

        // Docker reads this file instead of the index unless it uses containerd's image store. The
        // format is Docker's and not part of the OCI specification.
        let docker_manifest = json!([{
            "Config": blob_path(&config),
            "RepoTags": [reference.whole()],
            "Layers": Vec::from_iter(layers.iter().map(blob_path)),
        }]);

        let manifest = ImageManifestBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .media_type(MediaType::ImageManifest)
            .config(config)
            .layers(layers)
            .build()?;
        let mut manifest =
            archive.add_blob(MediaType::ImageManifest, to_sorted_json(&manifest)?)?;
        let mut annotations = HashMap::from([(IMAGE_NAME_ANNOTATION.into(), reference.whole())]);
        annotations.extend(reference.tag().map(|tag| (ANNOTATION_REF_NAME.into(), tag.into())));
        manifest.set_annotations(Some(annotations));
        let platform = PlatformBuilder::default().os(os).architecture(architecture).build()?;
        manifest.set_platform(Some(platform));

        let index = ImageIndexBuilder::default()
            .schema_version(SCHEMA_VERSION)
            .media_type(MediaType::ImageIndex)
            .manifests([manifest])
            .build()?;
        let layout = OciLayoutBuilder::default().image_layout_version("1.0.0").build()?;
        archive.add_file("oci-layout", to_sorted_json(&layout)?)?;
        archive.add_file("index.json", to_sorted_json(&index)?)?;
        archive.add_file("manifest.json", to_sorted_json(&docker_manifest)?)?;
        Ok(archive.0.into_inner()?.flush()?)
    }
}

/// Serializes `document` with sorted keys. `oci_spec` keeps annotations in a `HashMap`, whose order
/// would make the archive differ from one run to the next.
fn to_sorted_json(document: &impl Serialize) -> Result<Cursor<Vec<u8>>> {
    let mut value = serde_json::to_value(document)?;
    value.sort_all_objects();
    Ok(Cursor::new(serde_json::to_vec(&value)?))
}

fn blob_path(descriptor: &Descriptor) -> String {
    let digest = descriptor.digest();
    format!("blobs/{}/{}", digest.algorithm(), digest.digest())
}

struct Archive<W: Write>(tar::Builder<W>);

impl<W: Write> Archive<W> {
    fn add_file(&mut self, name: &str, mut content: impl Read + Seek) -> Result<()> {
        let size = content.seek(io::SeekFrom::End(0))?;
        content.rewind()?;
        let mut header = header(tar::EntryType::Regular, 0o644, Owner::ROOT, size);
        Ok(self.0.append_data(&mut header, name, content)?)
    }

    /// Adds `content` under its digest, and returns its descriptor.
    fn add_blob(
        &mut self,
        media_type: MediaType,
        mut content: impl Read + Seek,
    ) -> Result<Descriptor> {
        let mut hasher = Sha256::new();
        content.rewind()?;
        let size = io::copy(&mut content, &mut hasher)?;
        let digest: Digest = format!("sha256:{:x}", hasher.finalize()).parse()?;
        let descriptor = Descriptor::new(media_type, size, digest);
        self.add_file(&blob_path(&descriptor), content)?;
        Ok(descriptor)
    }
}
