//! A real OCI registry on the test node, and a client that pushes to it.

use std::fs;
use std::process::Command;
use std::sync::Once;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{eventually, node, paths, run, run_ok};

/// containerd uses plain HTTP for a registry on the loopback address.
const ADDRESS: &str = "127.0.0.1:5000";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const UPLOAD: &str = "/run/registry-upload";

fn ensure_ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        node::require_test_node();
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": "/var/lib/registry" } },
            "http": { "addr": ADDRESS },
        });
        fs::write("/run/registry.yaml", config.to_string()).unwrap();
        let mut command = Command::new(paths::tool("registry/usr/bin/docker-registry"));
        node::spawn_daemon(command.args(["serve", "/run/registry.yaml"]), "/var/log/registry.log");
        eventually("the registry answers", || {
            run(["curl", "-sf", &format!("http://{ADDRESS}/v2/")]).status == 0
        });
    });
}

fn put(url: &str, media_type: &str, body: &[u8]) {
    fs::write(UPLOAD, body).unwrap();
    run_ok(&format!(
        "curl -sS --fail-with-body -X PUT -H content-type:{media_type} --data-binary @{UPLOAD} {url}"
    ));
}

/// Uploads a blob, and returns its descriptor.
pub(crate) fn push_blob(repository: &str, media_type: &str, bytes: &[u8]) -> Value {
    ensure_ready();
    let digest = format!("sha256:{:x}", Sha256::digest(bytes));
    let uploads = format!("http://{ADDRESS}/v2/{repository}/blobs/uploads/");
    let location = run_ok(&format!("curl -fsS -X POST -w %header{{location}} {uploads}"));
    put(&format!("{location}&digest={digest}"), "application/octet-stream", bytes);
    json!({ "mediaType": media_type, "digest": digest, "size": bytes.len() })
}

/// Pushes `component` as the CNCF's Wasm OCI artifact, and returns the image's name.
///
/// The manifest and the configuration have the fields that `wkg oci push` writes. There is no
/// `rootfs` and no entrypoint, and the platform is wasip2/wasm.
pub fn push_artifact(repository: &str, component: &[u8], export: &str) -> String {
    let mut layer = push_blob(repository, "application/wasm", component);
    layer["annotations"] = json!({ "org.opencontainers.image.title": "app.wasm" });
    let config = json!({
        "created": "2025-01-01T00:00:00.123456789Z",
        "author": null,
        "architecture": "wasm",
        "os": "wasip2",
        "layerDigests": [layer["digest"]],
        "component": { "exports": [export], "imports": ["wasi:io/streams@0.2.0"], "target": null },
    });
    let config =
        push_blob(repository, "application/vnd.wasm.config.v0+json", config.to_string().as_bytes());
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": [layer] });
    push_manifest(repository, &manifest.to_string())
}

/// Uploads a manifest whose blobs are there already, and returns the image's name.
pub(crate) fn push_manifest(repository: &str, manifest: &str) -> String {
    let url = format!("http://{ADDRESS}/v2/{repository}/manifests/1");
    put(&url, MANIFEST, manifest.as_bytes());
    format!("{ADDRESS}/{repository}:1")
}
