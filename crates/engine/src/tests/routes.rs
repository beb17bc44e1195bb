//! How the gate moves a path to the preopen that it belongs to.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use wasmlsm_policy::{FileKind, Preopen, Rights};
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use super::fixture::{Fixture, READ, ROOT_FD, call};
use crate::gate::{FileGate, Route};

const PUBLIC_FD: u32 = 4;
const CWD_FD: u32 = 5;

/// An instance with the tree as `/`, and with `public` as a volume and as its working directory.
fn instance(tree: &Fixture) -> FileGate {
    let mut instance = tree.instance(tree.allow(&[("public", Rights::RW)]));
    for (fd, name) in [(PUBLIC_FD, "/public"), (CWD_FD, ".")] {
        let preopen = Preopen::new(Path::new(name), &tree.path("public"));
        instance.record_preopen(fd, &preopen, "/public");
    }
    instance
}

#[test]
fn a_path_at_the_working_directory_is_absolute_only_if_the_root_has_it() {
    let tree = Fixture::new();
    for directory in ["lib", "public/lib"] {
        fs::create_dir(tree.path(directory)).unwrap();
    }
    for file in ["file", "lib/both", "public/lib/both", "public/lib/own"] {
        fs::write(tree.path(file), "").unwrap();
    }
    let instance = instance(&tree);
    for (path, to_read, to_change) in [
        (".", CWD_FD, CWD_FD),
        ("new", CWD_FD, CWD_FD),
        ("file", CWD_FD, CWD_FD),
        ("./secret/key", CWD_FD, CWD_FD),
        ("secret/key", ROOT_FD, ROOT_FD),
        ("secret/new", ROOT_FD, ROOT_FD),
        ("lib/both", ROOT_FD, ROOT_FD),
        ("lib/new", ROOT_FD, ROOT_FD),
        ("lib/own", CWD_FD, ROOT_FD),
    ] {
        let call = call(&instance);
        assert_eq!(call.route_metadata((CWD_FD, path), true), Ok((to_read, path).into()));
        assert_eq!(call.route_change((CWD_FD, path), false), Ok((to_change, path).into()));
        assert_eq!(call.route_metadata((ROOT_FD, path), true), Ok((ROOT_FD, path).into()));
    }
}

#[test]
fn a_symlink_with_a_trailing_slash_is_never_removed() {
    let tree = Fixture::new();
    symlink(".", tree.path("public/inside")).unwrap();
    symlink("../..", tree.path("public/outside")).unwrap();
    let instance = instance(&tree);
    let error = |path| call(&instance).route_and_check_remove((PUBLIC_FD, path)).err();
    assert_eq!(error("inside/"), Some(ErrorCode::NotDirectory));
    assert_eq!(error("outside/"), Some(ErrorCode::NotPermitted));
    assert_eq!(error("outside"), None);
}

#[test]
fn a_route_names_the_file_that_the_kernel_would_reach() {
    let tree = Fixture::new();
    fs::create_dir(tree.path("secret/inner")).unwrap();
    symlink("../secret/inner", tree.path("public/out")).unwrap();
    symlink("../public", tree.path("secret/back")).unwrap();
    symlink(tree.path("public/loop"), tree.path("public/loop")).unwrap();
    let instance = instance(&tree);
    let route = |path| call(&instance).route_metadata((PUBLIC_FD, path), true);
    for path in ["..", "../secret/", "out", "out/../key", "out/../back/file", "../public/out/.."] {
        let Route { fd, path: routed } = route(path).unwrap();
        let start = if fd == ROOT_FD { tree.root.clone() } else { tree.path("public") };
        let expected = tree.path("public").join(path).canonicalize().unwrap();
        assert_eq!(start.join(routed).canonicalize().unwrap(), expected, "{path}");
    }
    assert_eq!(route("loop"), Err(ErrorCode::Loop));
    assert_eq!(route("../.."), Err(ErrorCode::NotPermitted));
    // Removing `out/` concerns the symlink, and never its target.
    assert_eq!(
        call(&instance).route_change((PUBLIC_FD, "out/"), false),
        Ok((PUBLIC_FD, "out/").into())
    );
}

#[test]
fn a_path_never_leaves_a_directory_that_the_guest_has_opened() {
    let tree = Fixture::new();
    fs::create_dir(tree.path("public/inner")).unwrap();
    symlink("../file", tree.path("public/inner/up")).unwrap();
    let mut instance = instance(&tree);
    instance.record_open(6, tree.path("public/inner"), FileKind::Dir);
    let open =
        |at| call(&instance).route_and_check_open(at, READ).map(|(_, permit, _)| permit.path);
    assert_eq!(open((PUBLIC_FD, "inner/up")), Ok(tree.path("public/file")));
    for path in ["up", "../file"] {
        assert_eq!(open((6, path)), Err(ErrorCode::NotPermitted));
    }
    let [event] = tree.events().try_into().unwrap();
    assert!(event.note.unwrap().contains("open it by its full path"));
}

#[test]
fn a_preopen_that_the_guest_has_closed_is_no_longer_reached() {
    let tree = Fixture::new();
    let mut instance = instance(&tree);
    let route = |instance: &FileGate| call(instance).route_metadata((PUBLIC_FD, "../secret"), true);
    instance.record_renumber(ROOT_FD, 9);
    assert_eq!(route(&instance), Ok((9, "secret").into()));
    instance.record_close(9);
    assert_eq!(route(&instance), Err(ErrorCode::NotPermitted));
}
