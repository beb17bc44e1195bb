//! Unpacking inlined, single and bundled files, and refusing hostile ones.

use std::fs;
use std::io::Write;
use std::path::Path;

use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};
use tar::{EntryType, Header};
use tempfile::TempDir;

use crate::{Store, assert_fails, digest, locked};

const BUNDLE: &str = "application/vnd.wasm.content.bundle.v1.tar+gzip";
const DATA: &str = "application/vnd.wasm.content.layer.v1+data";

/// One entry of a tar file. Its name and its size are written unchecked.
fn entry(kind: EntryType, name: &str, size: u64, content: &[u8]) -> Vec<u8> {
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
    header.set_entry_type(kind);
    header.set_size(size);
    header.set_cksum();
    let mut bytes = [header.as_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Unpacks an application whose components have these `files`.
fn unpack(files: [Value; 2], layers: &[(&str, &[u8])]) -> Result<TempDir> {
    let mut app = locked();
    for (index, files) in files.into_iter().enumerate() {
        app["components"][index]["files"] = files;
    }
    let store = layers.iter().fold(Store::of(&app), |store, (kind, bytes)| store.with(kind, bytes));
    let (image, directory) = (store.open()?, tempfile::tempdir()?);
    image.unpack_files(&image.load(&[], Path::new("/"))?, directory.path(), &store)?;
    Ok(directory)
}

#[test]
fn each_component_gets_the_files_that_it_lists_wherever_their_content_is() {
    let listed =
        |path, content: &str| json!({ "path": path, "digest": digest(content.as_bytes()) });
    let inline = json!({ "path": "x/y/small", "inline": "aGk", "digest": digest(b"hi") });
    let of_a = json!([inline, { "path": "empty", "inline": "" }, listed("x/one", "single"), listed("two", "bundled")]);
    let of_b = json!([listed("same", "single"), listed("also", "bundled")]);
    let bundle = gzip(
        &[
            entry(EntryType::Directory, "./", 0, b""),
            entry(EntryType::Regular, "./unlisted", 1, b"x"),
            entry(EntryType::Regular, "./any/name", 7, b"bundled"),
        ]
        .concat(),
    );
    let root = unpack([of_a, of_b], &[(DATA, b"single"), (BUNDLE, &bundle)]).unwrap();
    let paths = ["a/x/y/small", "a/empty", "a/x/one", "a/two", "b/same", "b/also"];
    let contents = paths.map(|path| fs::read_to_string(root.path().join(path)).unwrap());
    assert_eq!(contents, ["hi", "", "single", "bundled", "single", "bundled"]);
    let count = |path| fs::read_dir(root.path().join(path)).unwrap().count();
    assert_eq!(["", "a", "b"].map(count), [2, 3, 2]);
}

#[test]
fn a_listed_file_that_is_misplaced_missing_or_damaged_is_refused() {
    let at = |path: &str| json!({ "path": path, "inline": "" });
    let many = (0..50_000).map(|name| json!({ "path": name.to_string(), "digest": "d" }));
    for (files, cause) in [
        (json!([at("../b/x")]), "leads outside"),
        (json!([at("x/../../y")]), "leads outside"),
        (json!([at("/etc/x")]), "leads outside"),
        (json!([at(".")]), "no name"),
        (json!([at(&"x/".repeat(513))]), "limit of 1024 bytes"),
        (json!([at("x"), at("./x")]), "something else at that path"),
        (json!([at("x/y"), at("x")]), "something else at that path"),
        (json!([at("x"), at("x/y")]), "its parent is a file"),
        (json!([{ "path": "x", "inline": "!" }]), "not base64"),
        (json!([{ "path": "x", "inline": "aGk", "digest": digest(b"ho") }]), "wrong digest"),
        (json!([{ "path": "x", "source": "file:///etc/passwd" }]), "neither content nor"),
        (json!([{ "path": "x", "digest": digest(b"gone") }]), r#"the file "a/x" is missing"#),
        (many.collect(), "limit of 50000 files"),
    ] {
        assert_fails(unpack([files, json!([])], &[]), cause);
    }
}

#[test]
fn a_hostile_bundle_is_refused() {
    let long_name = vec![b'x'; 1 << 20];
    for (bundle, cause) in [
        (entry(EntryType::Regular, "../x", 1, b"x"), "leads outside"),
        (entry(EntryType::Regular, "/x", 1, b"x"), "leads outside"),
        (entry(EntryType::Symlink, "x", 0, b""), "neither a regular file nor"),
        (entry(EntryType::Link, "x", 0, b""), "neither a regular file nor"),
        (entry(EntryType::Fifo, "x", 0, b""), "neither a regular file nor"),
        (entry(EntryType::Regular, "x", (1 << 30) + 1, b""), "limit of 1 GiB"),
        (entry(EntryType::GNULongName, "x", 1 << 20, &long_name), "header is too large"),
        (entry(EntryType::Regular, "x", 4096, b"cut short"), "damaged"),
        (entry(EntryType::Directory, "x", 0, b"").repeat(50_001), "limit of 50000 files"),
    ] {
        assert_fails(unpack([json!([]), json!([])], &[(BUNDLE, &gzip(&bundle))]), cause);
    }
    assert_fails(unpack([json!([]), json!([])], &[(BUNDLE, b"not gzip")]), "damaged");
}
