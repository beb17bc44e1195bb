//! `wasmlsm pack`: writes an OCI image archive that contains one Wasm module or component.

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use oci_spec::distribution::Reference;
use oci_spec::image::{
    ANNOTATION_REF_NAME, Arch, ConfigBuilder, Descriptor, Digest, ImageConfigurationBuilder,
    ImageIndexBuilder, ImageManifestBuilder, MediaType, OciLayoutBuilder, Os, PlatformBuilder,
    RootFsBuilder, SCHEMA_VERSION,
};
use serde::Serialize;
use serde_json::json;
use sha2::{Digest as _, Sha256};

const WASM_LAYER: &str = "application/vnd.bytecodealliance.wasm.component.layer.v0+wasm";
/// The annotation from which containerd takes the name of an imported image.
const IMAGE_NAME_ANNOTATION: &str = "io.containerd.image.name";
/// The label that puts the layer's digest into the image configuration. Clients identify an image by
/// the digest of its configuration, which must therefore differ whenever the module does.
const LAYER_LABEL: &str = "io.wasmlsm.layer";

#[derive(clap::Args)]
pub struct Args {
    /// A `.wasm` or `.wat` file
    module: PathBuf,
    /// The image's name, such as `example.com/app:1`
    #[arg(short, long, value_name = "REF")]
    tag: String,
    /// The archive to write, for `ctr image import`, `nerdctl load` or `docker load`
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
    /// Store the module as a Wasm layer for the platform wasip1/wasm, instead of as a file in a
    /// root filesystem
    #[arg(long)]
    layer: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { module, tag, output, layer } = args;
    let reference: Reference = tag.parse().map_err(|error| {
        anyhow!("`{tag}` is not a valid image name ({error}); write it as `example.com/app:1`")
    })?;
    ensure!(
        reference.digest().is_none(),
        "`{tag}` has a digest, but the digest is computed from the image; give a tag instead"
    );
    let binary = read_module(module)?;
    let is_module = |path: &Path| matches!((path.canonicalize(), module.canonicalize()), (Ok(path), Ok(module)) if path == module);
    ensure!(
        !is_module(output),
        "the archive would replace {}; choose another output file",
        module.display()
    );
    let stem = module.file_stem().unwrap_or_default().to_string_lossy().replace('#', "_");

    let directory = output.parent().filter(|directory| *directory != "").unwrap_or(Path::new("."));
    let write = || -> Result<()> {
        let mut staged = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o644))
            .tempfile_in(directory)?;
        write_archive(&mut staged, &reference, &format!("{stem}.wasm"), &binary, *layer)?;
        Ok(staged.persist(output).map(drop).map_err(|error| error.error)?)
    };
    write().with_context(|| format!("cannot write {}", output.display()))?;
    outln!("{}: {}", output.display(), reference.whole());
    Ok(())
}

/// Reads a module or component, converts the text format to binary, and checks that it parses.
fn read_module(module: &Path) -> Result<Vec<u8>> {
    let name = module.display();
    let bytes = fs::read(module).with_context(|| format!("cannot read {name}"))?;
    if !bytes.starts_with(b"\0asm")
        && module.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("wat"))
    {
        bail!(
            "{name} is not WebAssembly; give a `.wasm` file, or a text file whose name ends in `.wat`"
        );
    }
    let binary = wat::Parser::new().parse_bytes(Some(module), &bytes)?.into_owned();
    let parsed =
        wasmparser::Parser::new(0).parse_all(&binary).try_for_each(|payload| payload.map(drop));
    parsed.map_err(|error| anyhow!("{name} is damaged ({error}); build or copy it again"))?;
    Ok(binary)
}

/// Writes an OCI image layout, as a tar file, whose entrypoint is the module `binary` at `/NAME`.
fn write_archive(
    out: impl Write,
    reference: &Reference,
    name: &str,
    binary: &[u8],
    as_layer: bool,
) -> Result<()> {
    let mut archive = Archive(tar::Builder::new(out));
    let (layer, os, architecture) = if as_layer {
        (archive.add_blob(WASM_LAYER.into(), binary)?, Os::from("wasip1"), Arch::Wasm)
    } else {
        let mut rootfs = Archive(tar::Builder::new(Vec::new()));
        rootfs.add_file(name, binary)?;
        let layer = archive.add_blob(MediaType::ImageLayer, &rootfs.0.into_inner()?)?;
        (layer, Os::Linux, Arch::default())
    };

    // containerd expects a diff id for each layer that it unpacks, and it never unpacks a Wasm layer.
    let diff_ids = Vec::from_iter((!as_layer).then(|| layer.digest().to_string()));
    let process = ConfigBuilder::default()
        .entrypoint([format!("/{name}")])
        .labels([(LAYER_LABEL.into(), layer.digest().to_string())])
        .build()?;
    let config = ImageConfigurationBuilder::default()
        .os(os.clone())
        .architecture(architecture.clone())
        .config(process)
        .rootfs(RootFsBuilder::default().typ("layers").diff_ids(diff_ids).build()?)
        .build()?;
    let config = archive.add_blob(MediaType::ImageConfig, &to_sorted_json(&config)?)?;

    // Docker reads this file instead of the index unless it uses containerd's image store. The
    // format is Docker's and not part of the OCI specification.
    let docker_manifest = json!([{
        "Config": blob_path(&config),
        "RepoTags": [reference.whole()],
        "Layers": [blob_path(&layer)],
    }]);

    let manifest = ImageManifestBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageManifest)
        .config(config)
        .layers([layer])
        .build()?;
    let mut manifest = archive.add_blob(MediaType::ImageManifest, &to_sorted_json(&manifest)?)?;
    let mut annotations = HashMap::from([(IMAGE_NAME_ANNOTATION.into(), reference.whole())]);
    annotations.extend(reference.tag().map(|tag| (ANNOTATION_REF_NAME.into(), tag.into())));
    manifest.set_annotations(Some(annotations));
    manifest
        .set_platform(Some(PlatformBuilder::default().os(os).architecture(architecture).build()?));

    let index = ImageIndexBuilder::default()
        .schema_version(SCHEMA_VERSION)
        .media_type(MediaType::ImageIndex)
        .manifests([manifest])
        .build()?;
    let layout = OciLayoutBuilder::default().image_layout_version("1.0.0").build()?;
    archive.add_file("oci-layout", &to_sorted_json(&layout)?)?;
    archive.add_file("index.json", &to_sorted_json(&index)?)?;
    archive.add_file("manifest.json", &to_sorted_json(&docker_manifest)?)?;
    Ok(archive.0.into_inner()?.flush()?)
}

/// Serializes `document` with sorted keys. `oci_spec` keeps annotations in a `HashMap`, whose order
/// would make the archive differ from one run to the next.
fn to_sorted_json(document: &impl Serialize) -> Result<Vec<u8>> {
    let mut value = serde_json::to_value(document)?;
    value.sort_all_objects();
    Ok(serde_json::to_vec(&value)?)
}

fn blob_path(descriptor: &Descriptor) -> String {
    let digest = descriptor.digest();
    format!("blobs/{}/{}", digest.algorithm(), digest.digest())
}

/// A tar file without timestamps or owners, so that the same module always gives the same image.
struct Archive<W: Write>(tar::Builder<W>);

impl<W: Write> Archive<W> {
    fn add_file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        Ok(self.0.append_data(&mut header, name, bytes)?)
    }

    /// Adds `bytes` under their digest, and returns their descriptor.
    fn add_blob(&mut self, media_type: MediaType, bytes: &[u8]) -> Result<Descriptor> {
        let digest: Digest = format!("sha256:{:x}", Sha256::digest(bytes)).parse()?;
        let descriptor = Descriptor::new(media_type, bytes.len() as u64, digest);
        self.add_file(&blob_path(&descriptor), bytes)?;
        Ok(descriptor)
    }
}
