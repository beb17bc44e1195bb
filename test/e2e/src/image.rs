//! OCI image archives, in the forms that `wasmlsm pack` does not make.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{must, paths};

const OCI: &str = "application/vnd.oci.image";

/// Packs the probe as the Wasm layer of the image `name`, and returns the archive's path.
pub fn probe_layer(name: &str) -> String {
    packed_layer(name, &paths::guests().join("probe.wasm"))
}

/// The same with another module in the probe's place, which only exits with 42.
pub fn replacement_layer(name: &str) -> String {
    let text = r#"(module (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
        (memory (export "memory") 1) (func (export "_start") (call $exit (i32.const 42))))"#;
    fs::write("/run/probe.wat", text).unwrap();
    packed_layer(name, Path::new("/run/probe.wat"))
}

fn packed_layer(name: &str, module: &Path) -> String {
    let (program, archive) = (paths::programs().join("wasmlsm"), "/run/layer.tar");
    must(&format!(
        "{} pack {} -t {name} -o {archive} --layer",
        program.display(),
        module.display()
    ));
    archive.into()
}

/// An image that is being put together.
pub struct Image {
    name: String,
    archive: tar::Builder<Vec<u8>>,
    top: Value,
}

fn add(archive: &mut tar::Builder<Vec<u8>>, name: &str, bytes: &[u8]) {
    let mut header = tar::Header::new_gnu();
    header.set_size(bytes.len() as u64);
    header.set_mode(0o755);
    archive.append_data(&mut header, name, bytes).unwrap();
}

impl Image {
    fn new(name: &str) -> Self {
        Self { name: name.into(), archive: tar::Builder::new(Vec::new()), top: Value::Null }
    }

    /// Every test guest, in `/`.
    pub fn of_guests(name: &str, entrypoint: &str) -> Self {
        let files = fs::read_dir(paths::guests())
            .expect("hack/test builds the guests")
            .map(|entry| entry.unwrap().path());
        let files =
            files.filter(|file| file.extension().is_none_or(|extension| extension == "wasm"));
        Self::of_files(name, &[entrypoint], &files.collect::<Vec<_>>())
    }

    /// `files`, in `/`.
    pub fn of_files(name: &str, entrypoint: &[&str], files: &[PathBuf]) -> Self {
        let named =
            |file: &PathBuf| (file.file_name().unwrap().to_str().unwrap().into(), file.clone());
        Self::of_paths(name, entrypoint, &files.iter().map(named).collect::<Vec<_>>())
    }

    /// `files`, each at its path in the image.
    pub fn of_paths(name: &str, entrypoint: &[&str], files: &[(String, PathBuf)]) -> Self {
        let mut rootfs = tar::Builder::new(Vec::new());
        for (path, file) in files {
            add(&mut rootfs, path, &fs::read(file).unwrap());
        }
        let mut image = Self::new(name);
        let layer = image.blob(&format!("{OCI}.layer.v1.tar"), &rootfs.into_inner().unwrap());
        let config = json!({
            "os": "linux", "architecture": "amd64", "config": { "Entrypoint": entrypoint, "Env": ["PATH=/usr/sbin:/usr/bin:/bin"] },
            "rootfs": { "type": "layers", "diff_ids": [layer["digest"]] },
        });
        image.manifest(&format!("{OCI}.config.v1+json"), &config, &layer);
        image
    }

    /// One Wasm layer, behind an index that has another platform first.
    pub fn behind_index(name: &str, module: &[u8]) -> Self {
        let mut image = Self::new(name);
        let layer =
            image.blob("application/vnd.bytecodealliance.wasm.component.layer.v0+wasm", module);
        let config = json!({
            "os": "wasip1", "architecture": "wasm", "config": { "Entrypoint": ["/app.wasm"], "Labels": { "name": name } },
            "rootfs": { "type": "layers", "diff_ids": [] },
        });
        image.manifest(&format!("{OCI}.config.v1+json"), &config, &layer);
        let wasm = image.top.clone();
        let empty = image.blob(&format!("{OCI}.layer.v1.tar"), &[0; 1024]);
        let other = json!({ "os": "linux", "architecture": "s390x", "rootfs": { "type": "layers", "diff_ids": [empty["digest"]] } });
        image.manifest(&format!("{OCI}.config.v1+json"), &other, &empty);
        let kind = format!("{OCI}.index.v1+json");
        let index =
            json!({ "schemaVersion": 2, "mediaType": kind, "manifests": [image.top, wasm] });
        image.top = image.blob(&kind, index.to_string().as_bytes());
        image
    }

    /// The CNCF's Wasm artifact, which has no entrypoint.
    pub fn artifact(name: &str, module: &[u8]) -> Self {
        let mut image = Self::new(name);
        let layer = image.blob("application/wasm", module);
        let config =
            json!({ "os": "wasip1", "architecture": "wasm", "layerDigests": [layer["digest"]] });
        image.manifest("application/vnd.wasm.config.v0+json", &config, &layer);
        image
    }

    fn blob(&mut self, kind: &str, bytes: &[u8]) -> Value {
        let hash = format!("{:x}", Sha256::digest(bytes));
        add(&mut self.archive, &format!("blobs/sha256/{hash}"), bytes);
        json!({ "mediaType": kind, "digest": format!("sha256:{hash}"), "size": bytes.len() })
    }

    fn manifest(&mut self, config_kind: &str, config: &Value, layer: &Value) {
        let kind = format!("{OCI}.manifest.v1+json");
        let described = self.blob(config_kind, config.to_string().as_bytes());
        let manifest = json!({ "schemaVersion": 2, "mediaType": kind, "config": described, "layers": [layer] });
        self.top = self.blob(&kind, manifest.to_string().as_bytes());
        self.top["platform"] =
            json!({ "os": config["os"], "architecture": config["architecture"] });
    }

    /// Writes the archive, and returns its path.
    pub fn save(mut self) -> String {
        self.top["annotations"] = json!({ "io.containerd.image.name": self.name });
        add(&mut self.archive, "oci-layout", br#"{"imageLayoutVersion": "1.0.0"}"#);
        add(
            &mut self.archive,
            "index.json",
            json!({ "schemaVersion": 2, "manifests": [self.top] }).to_string().as_bytes(),
        );
        let path = format!("/run/{}.tar", self.name.replace(['/', ':'], "-"));
        fs::write(&path, self.archive.into_inner().unwrap()).unwrap();
        path
    }

    /// Gives the image to containerd.
    pub fn import(self) {
        must(&format!("ctr image import --all-platforms {}", self.save()));
    }
}
