//! Builds OCI image archives, including the forms that `wasmlsm pack` does not produce.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{TempTree, paths, run_ok};

const OCI: &str = "application/vnd.oci.image";

/// Packs the probe as the Wasm layer of the image `name`, and returns the archive's path.
pub fn probe_layer(name: &str) -> String {
    packed_layer(name, &paths::guests().join("probe.wasm"))
}

/// Like [`probe_layer`], but packs a module that only exits with status 42.
pub fn replacement_layer(name: &str) -> String {
    let text = r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 1) (func (export "_start") (call $exit (i32.const 42))))"#;
    fs::write("/run/probe.wat", text).unwrap();
    packed_layer(name, Path::new("/run/probe.wat"))
}

fn packed_layer(name: &str, module: &Path) -> String {
    let (program, archive) = (paths::programs().join("wasmlsm"), "/run/layer.tar");
    run_ok(&format!(
        "{} pack {} -t {name} -o {archive} --layer",
        program.display(),
        module.display()
    ));
    archive.into()
}

/// The policy that an image from [`application`] carries.
pub const APPLICATION_POLICY: &str = "
allow: {fs: ['/app:ro', '/tmp:rw']}
deny: {fs: ['/app/secret:*']}
capabilities: []";

/// Packs the probe as the image `name`, with files in `/app`, a policy, a variable, a working
/// directory and a user. `flags` are further flags, each after a space. Returns the archive's path.
pub fn application(name: &str, flags: &str) -> String {
    let project = TempTree::new("app/config=packed app/secret=hidden app/static/page=hello");
    fs::write(project.path("policy.yaml"), APPLICATION_POLICY).unwrap();
    let archive = "/run/application.tar";
    run_ok(&format!(
        "env -C {} {} pack {} -t {name} -o {archive} --add app:/app --policy policy.yaml \
         --env GREETING=hi --workdir /app --user 1000:1000{flags}",
        project.root().display(),
        paths::programs().join("wasmlsm").display(),
        paths::guests().join("probe.wasm").display(),
    ));
    archive.into()
}

/// A builder for an OCI image archive.
pub struct Image {
    name: String,
    archive: tar::Builder<Vec<u8>>,
    root_descriptor: Value,
}

pub(crate) fn append_file(archive: &mut tar::Builder<Vec<u8>>, name: &str, bytes: &[u8]) {
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len() as u64);
    header.set_mode(0o755);
    archive.append_data(&mut header, name, bytes).unwrap();
}

impl Image {
    fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            archive: tar::Builder::new(Vec::new()),
            root_descriptor: Value::Null,
        }
    }

    /// Creates an image that has every test guest in `/`.
    pub fn from_guests(name: &str, entrypoint: &str) -> Self {
        let files = fs::read_dir(paths::guests())
            .expect("hack/test builds the guests")
            .map(|entry| entry.unwrap().path());
        let files =
            files.filter(|file| file.extension().is_none_or(|extension| extension == "wasm"));
        Self::from_files(name, &[entrypoint], &files.collect::<Vec<_>>())
    }

    /// Creates an image that has `files` in `/`.
    pub fn from_files(name: &str, entrypoint: &[&str], files: &[PathBuf]) -> Self {
        let with_file_name =
            |file: &PathBuf| (file.file_name().unwrap().to_str().unwrap().into(), file.clone());
        Self::from_paths(name, entrypoint, &files.iter().map(with_file_name).collect::<Vec<_>>())
    }

    /// Creates an image from pairs of a path in the image and the host file to put there.
    pub fn from_paths(name: &str, entrypoint: &[&str], files: &[(String, PathBuf)]) -> Self {
        let mut rootfs = tar::Builder::new(Vec::new());
        for (path, file) in files {
            append_file(&mut rootfs, path, &fs::read(file).unwrap());
        }
        let mut image = Self::new(name);
        let layer = image.add_blob(&format!("{OCI}.layer.v1.tar"), &rootfs.into_inner().unwrap());
        let config = json!({
            "os": "linux", "architecture": "amd64", "config": { "Entrypoint": entrypoint, "Env": ["PATH=/usr/sbin:/usr/bin:/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        image.add_manifest(&format!("{OCI}.config.v1+json"), &config, &layer);
        image
    }

    /// Creates an image with one Wasm layer, behind an index that lists another platform first.
    pub fn behind_index(name: &str, module: &[u8]) -> Self {
        let mut image = Self::new(name);
        let layer =
            image.add_blob("application/vnd.bytecodealliance.wasm.component.layer.v0+wasm", module);
        let config = json!({
            "os": "wasip1", "architecture": "wasm", "config": { "Entrypoint": ["/app.wasm"], "Labels": { "name": name } },
            "rootfs": { "type": "layers", "diff_ids": [] },
        });
        image.add_manifest(&format!("{OCI}.config.v1+json"), &config, &layer);
        let wasm = image.root_descriptor.clone();
        let empty = image.add_blob(&format!("{OCI}.layer.v1.tar"), &[0; 1024]);
        let other = json!({ "os": "linux", "architecture": "s390x", "rootfs": { "type": "layers", "diff_ids": [empty["digest"]] } });
        image.add_manifest(&format!("{OCI}.config.v1+json"), &other, &empty);
        let media_type = format!("{OCI}.index.v1+json");
        let index = json!({ "schemaVersion": 2, "mediaType": media_type, "manifests": [image.root_descriptor, wasm] });
        image.root_descriptor = image.add_blob(&media_type, index.to_string().as_bytes());
        image
    }

    /// Creates a Wasm OCI artifact in the CNCF's format, which has no entrypoint.
    pub fn artifact(name: &str, module: &[u8]) -> Self {
        let mut image = Self::new(name);
        let layer = image.add_blob("application/wasm", module);
        let config =
            json!({ "os": "wasip1", "architecture": "wasm", "layerDigests": [layer["digest"]] });
        image.add_manifest("application/vnd.wasm.config.v0+json", &config, &layer);
        image
    }

    fn add_blob(&mut self, media_type: &str, bytes: &[u8]) -> Value {
        let hash = format!("{:x}", Sha256::digest(bytes));
        append_file(&mut self.archive, &format!("blobs/sha256/{hash}"), bytes);
        json!({ "mediaType": media_type, "digest": format!("sha256:{hash}"), "size": bytes.len() })
    }

    fn add_manifest(&mut self, config_media_type: &str, config: &Value, layer: &Value) {
        let media_type = format!("{OCI}.manifest.v1+json");
        let config_descriptor = self.add_blob(config_media_type, config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "mediaType": media_type, "config": config_descriptor, "layers": [layer] });
        self.root_descriptor = self.add_blob(&media_type, manifest.to_string().as_bytes());
        self.root_descriptor["platform"] =
            json!({ "os": config["os"], "architecture": config["architecture"] });
    }

    /// Writes the archive, and returns its path.
    pub fn save(mut self) -> String {
        self.root_descriptor["annotations"] = json!({ "io.containerd.image.name": self.name });
        append_file(&mut self.archive, "oci-layout", br#"{"imageLayoutVersion": "1.0.0"}"#);
        append_file(
            &mut self.archive,
            "index.json",
            json!({ "schemaVersion": 2, "manifests": [self.root_descriptor] })
                .to_string()
                .as_bytes(),
        );
        let path = format!("/run/{}.tar", self.name.replace(['/', ':'], "-"));
        fs::write(&path, self.archive.into_inner().unwrap()).unwrap();
        path
    }

    /// Imports the image into containerd.
    pub fn import(self) {
        run_ok(&format!("ctr image import --all-platforms {}", self.save()));
    }
}
