//! `wasmlsm check` on an image archive.

use std::fs;
use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tar::EntryType::{self, Link, Regular, Symlink};

use crate::{CommandOutput, temp_dir_with, wasmlsm};

const MODULE: (&str, &str) = ("app.wat", r#"(module (func (export "_start")))"#);
const POLICY: &str = "wasmlsm-policy.yaml";

/// A tar entry: its path, its type, and its content or the target of its link.
type Entry<'a> = (&'a str, EntryType, &'a [u8]);

fn gzipped_tar(entries: &[Entry<'_>]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (path, kind, content) in entries {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(*kind);
        header.set_size(if *kind == Regular { content.len() as u64 } else { 0 });
        match kind {
            Regular => archive.append_data(&mut header, path, *content),
            _ => archive.append_link(&mut header, path, str::from_utf8(content).unwrap()),
        }
        .unwrap();
    }
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&archive.into_inner().unwrap()).unwrap();
    encoder.finish().unwrap()
}

/// Checks a compressed archive in Docker's format, whose image has two layers.
fn check_layers(lower: &[Entry<'_>], upper: &[Entry<'_>]) -> CommandOutput {
    let manifest =
        br#"[{"Config": "config", "RepoTags": ["app:1"], "Layers": ["lower", "upper"]}]"#;
    let archive = gzipped_tar(&[
        ("manifest.json", Regular, manifest),
        ("config", Regular, br#"{"os": "linux", "architecture": "amd64"}"#),
        ("lower", Regular, &gzipped_tar(lower)),
        ("upper", Regular, &gzipped_tar(upper)),
    ]);
    let files = temp_dir_with(&[]);
    fs::write(files.path().join("saved"), archive).unwrap();
    wasmlsm(files.path(), &["check", "saved"])
}

#[test]
fn the_policy_of_a_packed_image_is_printed_and_checked_against_the_node() {
    let files = temp_dir_with(&[
        MODULE,
        ("policy.toml", "\u{feff}[allow]\r\nnet = ['connect tcp example.com:443']\r\n"),
        ("strict.toml", "ceiling = 'none'"),
    ]);
    let run = |line: &str| wasmlsm(files.path(), &Vec::from_iter(line.split(' ')));
    for form in ["", " --layer"] {
        run(&format!("pack app.wat -t example.com/app:1 -o app.tar{form}")).ok();
        assert!(
            run("check app.tar").ok().ends_with("carries no policy, and so asks for nothing\n")
        );

        run(&format!("pack app.wat -t example.com/app:1 -o app.tar --policy policy.toml{form}"))
            .ok();
        let printed = run("check app.tar");
        assert!(printed.ok().starts_with("# example.com/app:1 ("));
        fs::write(files.path().join("printed.yaml"), printed.ok()).unwrap();
        assert_eq!(run("check printed.yaml").ok(), "ok: 1 allow and 0 deny rules\n");

        let report: Value = serde_json::from_str(run("check app.tar --json").ok()).unwrap();
        assert_eq!(report["images"].as_array().unwrap().len(), 1);
        let allow = &report["images"][0]["policy"]["allow"];
        assert_eq!(*allow, json!({ "net": ["connect tcp example.com:443"] }));
    }
    let archive = fs::File::open(files.path().join("app.tar")).unwrap();
    let mut piped = Command::new(env!("CARGO_BIN_EXE_wasmlsm"));
    assert_eq!(
        crate::run(piped.args(["check", "-"]).stdin(archive)).ok(),
        run("check app.tar").ok()
    );
    let refused = run("check app.tar --config strict.toml");
    assert!(refused.fails("above this node's ceiling").stdout.contains("example.com:443"));
}

#[test]
fn an_upper_layer_replaces_or_deletes_the_policy() {
    let lower: [Entry<'_>; 1] = [(POLICY, Regular, b"allow: {fs: '/lower:R'}")];
    let upper = b"allow: {fs: '/upper:R'}";
    let kept = check_layers(&lower, &[("app/wasmlsm-policy.yaml", Regular, upper)]);
    assert!(kept.ok().contains("/lower:R"));
    let replaced = check_layers(&lower, &[("./wasmlsm-policy.yaml", Regular, upper)]);
    assert!(replaced.ok().contains("/upper:R") && !replaced.ok().contains("/lower:R"));
    let deleted = check_layers(&lower, &[(".wh.wasmlsm-policy.yaml", Regular, b"")]);
    assert!(deleted.ok().contains("carries no policy"));
}

#[test]
fn an_image_cannot_show_one_policy_and_carry_another() {
    let lower: [Entry<'_>; 2] = [(POLICY, Regular, b"version: 1"), ("root", Symlink, b"/")];
    check_layers(&lower, &[]).ok();
    for (entry, message) in [
        (("root/wasmlsm-policy.yaml", Regular, &b"allow: {fs: '/:*'}"[..]), "through a link"),
        (("tmp/alias", Link, POLICY.as_bytes()), "through a link"),
        ((POLICY, Symlink, b"other"), "not a regular file"),
        ((POLICY, Regular, b"allow: {fs: '/a:Wrte'}"), "unknown flag `Wrte`"),
        ((POLICY, Regular, &[b' '; 300 << 10]), "at most 64 KiB"),
    ] {
        check_layers(&lower, &[entry]).fails(message);
    }
}

#[test]
fn a_file_that_is_no_complete_image_archive_is_an_error() {
    let files = temp_dir_with(&[MODULE, ("text.tar", "hello"), ("empty.tar", "")]);
    wasmlsm(files.path(), &["pack", "app.wat", "-t", "app", "-o", "whole.tar"]).ok();
    let whole = fs::read(files.path().join("whole.tar")).unwrap();
    fs::write(files.path().join("cut.tar"), &whole[..1000]).unwrap();
    for (file, message) in [
        ("absent.tar", "cannot read absent.tar"),
        ("text.tar", "not a complete tar file"),
        ("cut.tar", "not a complete tar file"),
        ("empty.tar", "contains no image"),
    ] {
        wasmlsm(files.path(), &["check", file]).fails(message);
    }
}
