//! Builds images in the shape that `spin registry push` gives them.
//!
//! The layers, their order, the locked application and the image's configuration follow
//! `push_locked_core` in Spin's `crates/oci`.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::image::append_file;
use crate::{Task, node, registry, run_ok};

/// The media type of a layer that is a compressed archive of files.
pub const BUNDLE: &str = "application/vnd.wasm.content.bundle.v1.tar+gzip";
/// The media type of a layer that is one file.
pub const DATA: &str = "application/vnd.wasm.content.layer.v1+data";
/// The media type of a layer that is a component.
pub const WASM: &str = "application/vnd.wasm.content.layer.v1+wasm";
const APPLICATION: &str = "application/vnd.fermyon.spin.application.v1+config";
const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const MAX_INLINE_SIZE: usize = 128;

/// Returns the OCI digest of `bytes`.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

/// Compresses `bytes` with gzip.
pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn content_reference(bytes: &[u8]) -> Value {
    let mut reference = json!({ "digest": digest(bytes) });
    if bytes.len() <= MAX_INLINE_SIZE {
        reference["inline"] = BASE64_STANDARD_NO_PAD.encode(bytes).into();
    }
    reference
}

fn push(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        empty => *empty = json!([item]),
    }
}

/// One `[component.ID]` of a manifest, with its HTTP triggers.
#[derive(Clone)]
pub struct SpinComponent {
    locked: Value,
    wasm: Vec<u8>,
    routes: Vec<Value>,
    files: BTreeMap<String, Vec<u8>>,
}

impl SpinComponent {
    /// Creates a component whose Wasm is in the file `wasm`. It has no trigger yet.
    pub fn new(id: &str, wasm: &Path) -> Self {
        let wasm = fs::read(wasm).unwrap_or_else(|error| panic!("{}: {error}", wasm.display()));
        let mut source = content_reference(&wasm);
        source["content_type"] = "application/wasm".into();
        let locked = json!({ "id": id, "source": source });
        Self { locked, wasm, routes: Vec::new(), files: BTreeMap::new() }
    }

    /// Adds a trigger for `route`.
    pub fn route(mut self, route: &str) -> Self {
        self.routes.push(route.into());
        self
    }

    /// Adds a trigger that only other components can reach.
    pub fn private(mut self) -> Self {
        self.routes.push(json!({ "private": true }));
        self
    }

    /// Adds to the component's `environment`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.locked["env"][name] = value.into();
        self
    }

    /// Adds to the component's `variables`.
    pub fn variable(mut self, name: &str, template: &str) -> Self {
        self.locked["config"][name] = template.into();
        self
    }

    /// Adds a file at the relative `path`.
    pub fn file(mut self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.files.insert(path.into(), content.as_ref().into());
        self
    }

    /// Adds to `allowed_outbound_hosts`.
    pub fn allow_host(mut self, entry: &str) -> Self {
        if entry.contains(".spin.internal") {
            self.locked["host_requirements"]["local_service_chaining"] = "required".into();
        }
        self.listing("allowed_outbound_hosts", entry)
    }

    /// Adds to `key_value_stores`.
    pub fn store(self, label: &str) -> Self {
        self.listing("key_value_stores", label)
    }

    /// Adds `item` to the list `key` of the component's metadata.
    pub fn listing(mut self, key: &str, item: &str) -> Self {
        push(&mut self.locked["metadata"][key], item.into());
        self
    }

    /// Lists the component's files in `locked`, and returns their layers.
    fn file_layers(&mut self, is_bundled: bool) -> Vec<(&'static str, Vec<u8>)> {
        let (mut layers, mut bundle) = (Vec::new(), tar::Builder::new(Vec::new()));
        let mut root = tar::Header::new_gnu();
        root.set_entry_type(tar::EntryType::Directory);
        root.set_size(0);
        bundle.append_data(&mut root, "./", &[][..]).unwrap();
        for (path, content) in &self.files {
            let mut reference = content_reference(content);
            reference["path"] = path.as_str().into();
            push(&mut self.locked["files"], reference);
            if is_bundled {
                append_file(&mut bundle, path, content);
            } else if content.len() > MAX_INLINE_SIZE {
                layers.push((DATA, content.clone()));
            }
        }
        if is_bundled && !self.files.is_empty() {
            layers.push((BUNDLE, gzip(&bundle.into_inner().unwrap())));
        }
        layers
    }
}

type Edit = Box<dyn FnOnce(&mut Value)>;

/// A Spin application that has not been pushed yet.
pub struct SpinApp {
    name: String,
    locked: Value,
    components: Vec<SpinComponent>,
    is_bundled: bool,
    edits: Vec<Edit>,
}

impl SpinApp {
    /// Creates an application without components.
    pub fn new(name: &str) -> Self {
        let metadata = json!({
            "name": name, "version": "0.1.0", "trigger": { "type": "http" }, "triggers": {},
        });
        let locked = json!({ "spin_lock_version": 0, "metadata": metadata, "triggers": [], "components": [] });
        let (components, edits) = Default::default();
        Self { name: name.into(), locked, components, is_bundled: false, edits }
    }

    /// Adds to the application's `variables`. One without a `default` is required.
    pub fn variable(mut self, name: &str, default: Option<&str>) -> Self {
        self.locked["variables"][name] = default.map_or(json!({}), |it| json!({ "default": it }));
        self
    }

    /// Adds a component and its triggers.
    pub fn component(mut self, component: SpinComponent) -> Self {
        for route in &component.routes {
            let config = json!({ "route": route, "component": component.locked["id"] });
            self = self.trigger("http", config);
        }
        self.components.push(component);
        self
    }

    /// Adds a trigger of any type.
    pub fn trigger(mut self, kind: &str, config: Value) -> Self {
        let number = self.locked["triggers"].as_array().unwrap().len() + 1;
        let id = format!("{kind}-trigger{number}");
        let trigger = json!({ "id": id, "trigger_type": kind, "trigger_config": config });
        push(&mut self.locked["triggers"], trigger);
        self
    }

    /// Puts each component's files into one archive, as Spin does if there are many.
    pub fn bundled(self) -> Self {
        Self { is_bundled: true, ..self }
    }

    /// Lets `edit` change the finished locked application.
    pub fn edit(mut self, edit: impl FnOnce(&mut Value) + 'static) -> Self {
        self.edits.push(Box::new(edit));
        self
    }

    /// Assembles the image.
    pub fn build(self) -> SpinImage {
        let Self { name, mut locked, components, is_bundled, edits } = self;
        let mut layers = Vec::new();
        for mut component in components {
            let files = component.file_layers(is_bundled);
            for layer in [(WASM, component.wasm)].into_iter().chain(files) {
                if !layers.contains(&layer) {
                    layers.push(layer);
                }
            }
            if let Some(requirements) = component.locked.get("host_requirements") {
                locked["host_requirements"] = requirements.clone();
                locked["must_understand"] =
                    json!(["host_requirements", "component_host_requirements"]);
                locked["spin_lock_version"] = 1.into();
            }
            push(&mut locked["components"], component.locked);
        }
        edits.into_iter().for_each(|edit| edit(&mut locked));
        let locked = locked.to_string().into_bytes();
        let config = json!({
            "architecture": "wasm", "os": "Wasip1",
            "config": { "Labels": { "com.fermyon.spin.lockedAppDigest": digest(&locked) } },
            "rootfs": { "type": "layers", "diff_ids": [] },
        });
        layers.push((APPLICATION, locked));
        SpinImage { name, layers, config }
    }
}

/// The image of a Spin application. A test may change its fields to damage it.
pub struct SpinImage {
    name: String,
    /// The media type and the content of each layer.
    pub layers: Vec<(&'static str, Vec<u8>)>,
    /// The image's configuration.
    pub config: Value,
}

impl SpinImage {
    /// The name under which the image is imported.
    pub fn reference(&self) -> String {
        format!("test.example/spin/{}:1", self.name)
    }

    /// Passes each blob to `store`, which returns its descriptor, and returns the manifest.
    fn manifest(&self, mut store: impl FnMut(&str, &[u8]) -> Value) -> String {
        let config = store(CONFIG, self.config.to_string().as_bytes());
        let layers = Vec::from_iter(self.layers.iter().map(|(kind, bytes)| store(kind, bytes)));
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers })
            .to_string()
    }

    /// Writes an OCI archive to `path`.
    pub fn archive(&self, path: impl AsRef<Path>) {
        let mut archive = tar::Builder::new(Vec::new());
        let mut store = |media_type: &str, bytes: &[u8]| {
            let digest = digest(bytes);
            append_file(&mut archive, &format!("blobs/{}", digest.replace(':', "/")), bytes);
            json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() })
        };
        let manifest = self.manifest(&mut store);
        let mut descriptor = store(MANIFEST, manifest.as_bytes());
        descriptor["annotations"] = json!({ "io.containerd.image.name": self.reference() });
        let index = json!({ "schemaVersion": 2, "manifests": [descriptor] });
        append_file(&mut archive, "oci-layout", br#"{"imageLayoutVersion": "1.0.0"}"#);
        append_file(&mut archive, "index.json", index.to_string().as_bytes());
        fs::write(path, archive.into_inner().unwrap()).unwrap();
    }

    /// Writes an OCI archive on the test node, and returns its path.
    pub fn save(&self) -> String {
        node::require_test_node();
        let path = format!("/run/spin-{}.tar", self.name);
        self.archive(&path);
        path
    }

    /// Imports the image into containerd, and returns its name.
    pub fn import(&self) -> String {
        node::ensure_ready();
        run_ok(&format!("ctr image import --all-platforms {}", self.save()));
        self.reference()
    }

    /// Imports the image, and returns a task that runs it with the command that SpinKube gives.
    /// The task listens on port 80.
    pub fn task(&self) -> Task {
        Task::from_entrypoint("/").image(&self.import())
    }

    /// Pushes the image to the node's registry, and returns its name there.
    pub fn push(&self) -> String {
        let manifest = self.manifest(|kind, bytes| registry::push_blob(&self.name, kind, bytes));
        registry::push_manifest(&self.name, &manifest)
    }
}
