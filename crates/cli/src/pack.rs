//! `wasmlsm pack`

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use oci_spec::distribution::Reference;
use oci_spec::image::MediaType;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const WASM_LAYER: &str = "application/vnd.bytecodealliance.wasm.component.layer.v0+wasm";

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
    /// Make the module a Wasm layer for the platform wasip1/wasm, not a file in a file system
    #[arg(long)]
    layer: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { module, tag, output, layer } = args;
    let reference: Reference = tag.parse().map_err(|error| {
        anyhow!("`{tag}` cannot name an image ({error}); write it as `example.com/app:1`")
    })?;
    ensure!(
        reference.digest().is_none(),
        "`{tag}` has a digest, which only the image decides; give a tag"
    );
    let binary = read(module)?;
    let is_module = |path: &Path| matches!((path.canonicalize(), module.canonicalize()), (Ok(path), Ok(module)) if path == module);
    ensure!(!is_module(output), "the archive would replace {}; name another", module.display());
    let stem = module.file_stem().unwrap_or_default().to_string_lossy().replace('#', "_");

    let folder = output.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
    let write = || -> Result<()> {
        let mut staged = tempfile::Builder::new()
            .permissions(fs::Permissions::from_mode(0o644))
            .tempfile_in(folder)?;
        archive(&mut staged, &reference, &format!("{stem}.wasm"), &binary, *layer)?;
        Ok(staged.persist(output).map(drop).map_err(|error| error.error)?)
    };
    write().with_context(|| format!("cannot write {}", output.display()))?;
    outln!("{}: {}", output.display(), reference.whole());
    Ok(())
}

fn read(module: &Path) -> Result<Vec<u8>> {
    let name = module.display();
    let bytes = fs::read(module).with_context(|| format!("cannot read {name}"))?;
    if !bytes.starts_with(b"\0asm")
        && module.extension().is_none_or(|extension| !extension.eq_ignore_ascii_case("wat"))
    {
        bail!(
            "{name} is not WebAssembly; give a `.wasm` file, or a text one whose name ends in `.wat`"
        );
    }
    let binary = wat::Parser::new().parse_bytes(Some(module), &bytes)?.into_owned();
    let whole = wasmparser::Parser::new(0).parse_all(&binary).try_for_each(|part| part.map(drop));
    whole.map_err(|error| anyhow!("{name} is damaged ({error}); build or copy it again"))?;
    Ok(binary)
}

fn archive(
    out: impl Write,
    reference: &Reference,
    name: &str,
    binary: &[u8],
    as_layer: bool,
) -> Result<()> {
    let mut archive = Archive(tar::Builder::new(out));
    let (layer, os, architecture) = if as_layer {
        (archive.blob(WASM_LAYER, binary)?, "wasip1", "wasm".into())
    } else {
        let mut rootfs = Archive(tar::Builder::new(Vec::new()));
        rootfs.file(name, binary)?;
        let layer = archive.blob(MediaType::ImageLayer.as_ref(), &rootfs.0.into_inner()?)?;
        (layer, "linux", oci_spec::image::Arch::default().to_string())
    };
    // containerd unpacks no Wasm layer, and wants an id for each layer that it does unpack.
    let unpacked = Vec::from_iter((!as_layer).then(|| layer["digest"].clone()));
    let config = json!({
        "os": os,
        "architecture": architecture,
        // Clients know an image by the digest of this, so it must differ when the module does.
        "config": { "Entrypoint": [format!("/{name}")], "Labels": { "io.wasmlsm.layer": layer["digest"] } },
        "rootfs": { "type": "layers", "diff_ids": unpacked },
    });
    let config = archive.blob(MediaType::ImageConfig.as_ref(), config.to_string().as_bytes())?;
    let manifest = json!({ "schemaVersion": 2, "mediaType": MediaType::ImageManifest, "config": config, "layers": [layer] });
    let mut manifest =
        archive.blob(MediaType::ImageManifest.as_ref(), manifest.to_string().as_bytes())?;
    manifest["platform"] = json!({ "os": os, "architecture": architecture });
    manifest["annotations"] = json!({
        "io.containerd.image.name": reference.whole(),
        "org.opencontainers.image.ref.name": reference.tag(),
    });

    let index =
        json!({ "schemaVersion": 2, "mediaType": MediaType::ImageIndex, "manifests": [manifest] });
    // What Docker reads when it does not keep its images in containerd.
    let docker = json!([{ "Config": path_of(&config), "RepoTags": [reference.whole()], "Layers": [path_of(&layer)] }]);
    for (name, document) in [
        ("oci-layout", json!({ "imageLayoutVersion": "1.0.0" })),
        ("index.json", index),
        ("manifest.json", docker),
    ] {
        archive.file(name, document.to_string().as_bytes())?;
    }
    Ok(archive.0.into_inner()?.flush()?)
}

fn path_of(descriptor: &Value) -> String {
    format!("blobs/{}", descriptor["digest"].as_str().unwrap_or_default().replace(':', "/"))
}

/// A tar file with no time or owner in it, so that one module always gives one image.
struct Archive<W: Write>(tar::Builder<W>);

impl<W: Write> Archive<W> {
    fn file(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        let mut header = tar::Header::new_gnu();
        header.set_size(bytes.len() as u64);
        header.set_mode(0o644);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        Ok(self.0.append_data(&mut header, name, bytes)?)
    }

    /// Adds `bytes`, and returns their descriptor.
    fn blob(&mut self, media_type: &str, bytes: &[u8]) -> Result<Value> {
        let digest = format!("sha256:{:x}", Sha256::digest(bytes));
        let descriptor = json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() });
        self.file(&path_of(&descriptor), bytes)?;
        Ok(descriptor)
    }
}
