//! `wasmlsm pack`.

use std::collections::HashMap;
use std::fs;
use std::io::Read;

use serde_json::{Value, json};

use crate::{temp_dir_with, wasmlsm};

const MODULE: (&str, &str) = ("app.wat", r#"(module (func (export "_start")))"#);

#[test]
fn the_same_module_always_gives_the_same_archive() {
    let files = temp_dir_with(&[MODULE]);
    let pack = |output, extra_args: &[&str]| {
        let result = wasmlsm(
            files.path(),
            &[&["pack", "app.wat", "-t", "example.com/app", "-o", output], extra_args].concat(),
        );
        assert_eq!(result.ok(), format!("{output}: example.com/app:latest\n"));
        fs::read(files.path().join(output)).unwrap()
    };
    assert_eq!(pack("a.tar", &[]), pack("b.tar", &[]));
    assert_ne!(pack("a.tar", &[]), pack("c.tar", &["--layer"]));
}

#[test]
fn bad_input_is_reported_and_nothing_is_written() {
    let files = temp_dir_with(&[
        MODULE,
        ("text.wasm", "hello"),
        ("cut.wasm", "\0asm\x01\0\0\0\x01\x7f"),
        ("bad.wat", "(module"),
        ("old.tar", "kept"),
    ]);
    for (module, tag, output, message) in [
        ("absent.wasm", "app", "old.tar", "cannot read absent.wasm"),
        ("text.wasm", "app", "old.tar", "is not WebAssembly"),
        ("cut.wasm", "app", "old.tar", "cut.wasm is damaged"),
        ("bad.wat", "app", "old.tar", "bad.wat:1:8"),
        ("app.wat", "My App", "old.tar", "is not a valid image name"),
        ("app.wat", "app", "app.wat", "would replace app.wat"),
        ("app.wat", "app", "absent/new.tar", "cannot write absent/new.tar"),
    ] {
        wasmlsm(files.path(), &["pack", module, "-t", tag, "-o", output]).fails(message);
    }
    assert_eq!(fs::read_to_string(files.path().join("old.tar")).unwrap(), "kept");
    assert_eq!(files.path().read_dir().unwrap().count(), 5);
}

#[test]
fn a_wasm_layer_image_has_the_wasip1_platform_its_name_and_no_diff_ids() {
    let files = temp_dir_with(&[MODULE]);
    wasmlsm(
        files.path(),
        &["pack", "app.wat", "-t", "example.com/app:1", "-o", "a.tar", "--layer"],
    )
    .ok();
    let mut archive = tar::Archive::new(fs::File::open(files.path().join("a.tar")).unwrap());
    let mut contents = HashMap::new();
    for mut entry in archive.entries().unwrap().map(Result::unwrap) {
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        contents.insert(entry.path().unwrap().display().to_string(), bytes);
    }
    let blob = |descriptor: &Value| {
        &contents[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))]
    };
    let parse = |bytes: &[u8]| serde_json::from_slice::<Value>(bytes).unwrap();

    let image = &parse(&contents["index.json"])["manifests"][0];
    assert_eq!(image["platform"], json!({ "os": "wasip1", "architecture": "wasm" }));
    assert_eq!(image["annotations"]["io.containerd.image.name"], "example.com/app:1");
    let manifest = parse(blob(image));
    let layer = &manifest["layers"][0];
    assert!(blob(layer).starts_with(b"\0asm"));
    let expected = json!({
        "os": "wasip1",
        "architecture": "wasm",
        "config": { "Entrypoint": ["/app.wasm"], "Labels": { "io.wasmlsm.layer": layer["digest"] } },
        "rootfs": { "type": "layers", "diff_ids": [] },
    });
    assert_eq!(parse(blob(&manifest["config"])), expected);
}
