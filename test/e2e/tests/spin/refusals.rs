//! Images that fail Create, `wasmlsm run` and `wasmlsm check`, each with its cause.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::spin::{self, SpinApp, SpinComponent, SpinImage};
use wasmlsm_e2e::{Outcome, Server, node, paths, run, run_ok};

use crate::probe;

fn app(name: &str) -> SpinApp {
    SpinApp::new(name).component(probe("app").route("/...").file("file", [b'x'; 200]))
}

fn without_layer(name: &str, media_type: &str) -> SpinImage {
    let mut image = app(name).build();
    image.layers.retain(|(kind, _)| *kind != media_type);
    image
}

/// An image with an archive whose only entry has this `name` and claims this `size`.
fn with_bundle(image: &str, name: &str, size: u64) -> SpinImage {
    let mut header = tar::Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_size(size);
    header.set_cksum();
    let mut image = app(image).build();
    image.layers.push((spin::BUNDLE, spin::gzip(&[header.as_bytes(), &[0; 1536][..]].concat())));
    image
}

fn run_archive(archive: &str) -> Outcome {
    run(format!("env HOME=/run wasmlsm run {archive} --http-listen 127.0.0.1:3000").split(' '))
}

#[test]
fn an_unsupported_or_damaged_image_is_refused_with_the_cause_and_leaves_nothing() {
    let listing = |name, key| app(name).component(probe("needy").listing(key, "default")).build();
    let redis = app("redis").trigger("redis", json!({ "component": "app", "channel": "news" }));
    let inline = app("inline").edit(|it| it["components"][0]["files"][0]["inline"] = "eA".into());
    let mut relabelled = app("relabelled").build();
    relabelled.config = app("another").build().config;
    let not_wasm = SpinComponent::new("native", &paths::guests().join("probe"));
    for (image, cause) in [
        (redis.build(), "and wasmlsm supports only `http`"),
        (listing("sqlite", "databases"), "the component `needy`: it lists `sqlite_databases`"),
        (listing("ai", "ai_models"), "the component `needy`: it lists `ai_models`"),
        (without_layer("no-wasm", spin::WASM), "is missing from the image"),
        (without_layer("no-data", spin::DATA), "is missing: no layer has content"),
        (inline.build(), "its content has the wrong digest"),
        (relabelled, "is not the digest of the image's locked application"),
        (with_bundle("climbing", "../../climbed", 1), "its path leads outside its directory"),
        (with_bundle("huge", "zeros", 2 << 30), "over the limit of 1 GiB"),
        (app("native").component(not_wasm.private()).build(), "the component `native`"),
    ] {
        image.task().assert_refused(cause);
        run_archive(&image.save()).assert_fails_with(cause);
        run(["wasmlsm", "check", &image.save()]).assert_fails_with(cause);
    }
    node::assert_clean();
}

#[test]
fn a_required_variable_must_be_set() {
    let image = app("required").variable("api_token", None).build();
    image.task().assert_refused("SPIN_VARIABLE_API_TOKEN");
    run_archive(&image.save()).assert_fails_with("SPIN_VARIABLE_API_TOKEN");
    let server = Server::start(&image.task().flags("--env SPIN_VARIABLE_API_TOKEN=t"), 80);
    assert_eq!(server.body("env+SPIN_VARIABLE_API_TOKEN"), "ENOENT");
}

#[test]
fn a_layer_that_has_changed_or_gone_since_the_pull_is_noticed_although_its_code_is_cached() {
    let content = [b'y'; 200];
    let component = probe("app").route("/...").file("file", content);
    let image = SpinApp::new("changed").component(component).build();
    Server::start(&image.task(), 80).stop().ok();

    let archive = image.save();
    let mut bytes = fs::read(&archive).unwrap();
    let offset = bytes.windows(content.len()).position(|window| window == content).unwrap();
    let (changed, removed) = (image.task(), image.task());
    bytes[offset] = b'z';
    fs::write(&archive, bytes).unwrap();
    run_archive(&archive).assert_fails_with("its content has the wrong digest");

    let blobs = "/var/lib/containerd/io.containerd.content.v1.content/blobs";
    let blob = format!("{blobs}/{}", spin::digest(&content).replace(':', "/"));
    fs::write(&blob, [b'z'; 200]).unwrap();
    changed.assert_refused("its content has the wrong digest");
    fs::write(&blob, content).unwrap();

    run_ok(&format!("ctr content delete {}", spin::digest(&image.layers[0].1)));
    removed.assert_refused("is missing; pull or save the image again");
}
