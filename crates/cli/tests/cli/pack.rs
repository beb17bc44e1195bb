//! `wasmlsm pack`.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};

use serde_json::{Value, json};

use crate::{temp_dir_with, wasmlsm};

const MODULE: (&str, &str) = ("app.wat", r#"(module (func (export "_start")))"#);

/// The mode, owner and symlink target of each file of a tar archive, and its content.
type Contents = BTreeMap<String, (String, Vec<u8>)>;

fn unpack(archive: &[u8]) -> Contents {
    let mut contents = Contents::new();
    for mut entry in tar::Archive::new(archive).entries().unwrap().map(Result::unwrap) {
        let header = entry.header();
        let (mode, uid, gid) =
            (header.mode().unwrap(), header.uid().unwrap(), header.gid().unwrap());
        let target = entry.link_name().unwrap().map(|target| format!(" {}", target.display()));
        let summary = format!("{mode:o} {uid}:{gid}{}", target.unwrap_or_default());
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        contents.insert(entry.path().unwrap().display().to_string(), (summary, bytes));
    }
    contents
}

fn blob<'a>(contents: &'a Contents, descriptor: &Value) -> &'a [u8] {
    &contents[&format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"))].1
}

fn parse(bytes: &[u8]) -> Value {
    serde_json::from_slice(bytes).unwrap()
}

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
    let contents = unpack(&fs::read(files.path().join("a.tar")).unwrap());
    let blob = |descriptor: &Value| blob(&contents, descriptor);

    let image = &parse(&contents["index.json"].1)["manifests"][0];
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

#[test]
fn an_application_is_packed_with_its_files_settings_and_a_tmp_directory() {
    let files = temp_dir_with(&[
        MODULE,
        ("site/index.html", "hello"),
        ("a:b.conf", "x"),
        ("policy.yaml", "allow: {fs: 'site:ro'}"),
    ]);
    symlink("index.html", files.path().join("site/home")).unwrap();
    fs::set_permissions(files.path().join("a:b.conf"), Permissions::from_mode(0o600)).unwrap();
    let line = "pack app.wat -t app -o site/app.tar --add site:site --add a:b.conf:/etc/ \
        --policy policy.yaml --env A=1 --env B=x=y --env A= --workdir /app/ --user 1000:2000";
    let pack = || {
        wasmlsm(files.path(), &Vec::from_iter(line.split(' '))).ok();
        fs::read(files.path().join("site/app.tar")).unwrap()
    };
    // The second archive does not contain the first, although that is in an added directory.
    assert!(pack() == pack());

    let contents = unpack(&pack());
    let manifest = parse(blob(&contents, &parse(&contents["index.json"].1)["manifests"][0]));
    let process = parse(blob(&contents, &manifest["config"]))["config"].take();
    assert_eq!(
        json!([process["Env"], process["WorkingDir"], process["User"]]),
        json!([["B=x=y", "A="], "/app", "1000:2000"])
    );
    let layer = unpack(blob(&contents, &manifest["layers"][0]));
    let listing = Vec::from_iter(layer.iter().map(|(path, file)| format!("{path} {}", file.0)));
    let expected = [
        "app 755 1000:2000",
        "app.wasm 644 0:0",
        "app/site 755 1000:2000",
        "app/site/home 777 1000:2000 index.html",
        "app/site/index.html 644 1000:2000",
        "etc 755 0:0",
        "etc/a:b.conf 644 1000:2000",
        "tmp 1777 0:0",
        "wasmlsm-policy.yaml 644 0:0",
    ];
    assert_eq!(listing, expected);
    assert_eq!(layer["app/site/index.html"].1, b"hello");
}

#[test]
fn a_bad_file_or_setting_is_reported_and_nothing_is_written() {
    let files = temp_dir_with(&[MODULE, ("a", "allow: {fs: '/a:Wrte'}"), ("old.tar", "kept")]);
    for (flags, message) in [
        ("--add a", "write SRC:DEST"),
        ("--add a:/a:ro", "give rights in the policy"),
        ("--add absent:/a", "cannot read absent"),
        ("--add /dev/null:/a", "a socket, a FIFO or a device"),
        ("--add a:/a --add app.wat:/a", "the image has /a already"),
        ("--add a:/a --add a:/a/b", "/a is not a directory in the image"),
        ("--add a:/tmp", "end it with `/`"),
        ("--add a:/app.wasm", "the module is /app.wasm"),
        ("--add a:/wasmlsm-policy.yaml", "give that with `--policy`"),
        ("--add a:/proc/a", "own /proc would hide"),
        ("--add a:/.wh.a", "marks a deleted file"),
        ("--add old.tar:/a", "would replace old.tar"),
        ("--policy a", "unknown flag `Wrte`"),
        ("--policy old.tar", "would replace old.tar"),
        ("--env HOME", "write NAME=VALUE"),
        ("--env =x", "write NAME=VALUE"),
        ("--workdir app", "not an absolute path"),
        ("--workdir /app.wasm", "the image has /app.wasm already"),
        ("--user nobody", "not a numeric user"),
        ("--user 1:4294967295", "not a numeric user"),
    ] {
        let line = format!("pack app.wat -t app -o old.tar {flags}");
        wasmlsm(files.path(), &Vec::from_iter(line.split(' '))).fails(message);
    }
    assert_eq!(fs::read_to_string(files.path().join("old.tar")).unwrap(), "kept");
    assert_eq!(files.path().read_dir().unwrap().count(), 3);
}
