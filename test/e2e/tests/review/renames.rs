//! Reviews of renamed directories, and of paths that are longer than `PATH_MAX`.

use std::fs;
use std::os::unix::fs::MetadataExt;

use rustix::fs::XattrFlags;
use wasmlsm_e2e::{Guest, Guests, TempTree, run_ok};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn a_renamed_directory_is_committed_without_copying_its_files() {
    for guest in Guests(&[Guest::Module, Guest::P3, Guest::Native]) {
        let data = TempTree::new("old/a=1 old/inner/b=2 old/gone=3");
        let inode = data.path("old/inner/b").metadata().unwrap().ino();
        let task = reviewed(&data, guest);
        let work =
            ["rename /data/old /data/new", "unlink /data/new/gone", "read /data/new/inner/b"];
        assert_eq!(task.run(&work).ok(), "ok\nok\nok 2");
        assert!(wasmlsm(&format!("diff {} /data/new/a", task.id)).ok().contains("\n+1"));
        wasmlsm(&format!("commit {}", task.id)).ok();
        assert_eq!(snapshot(data.root()), snapshot(TempTree::new("new/a=1 new/inner/b=2").root()));
        assert_eq!(data.path("new/inner/b").metadata().unwrap().ino(), inode);
    }
}

#[test]
fn swapped_directories_lose_no_file_in_whichever_order_they_are_committed() {
    for first in ["/data/a", "/data/b", "/data/a/x"] {
        let data = TempTree::new("a/same=1 a/x/y=2 b/same=3 b/x=4");
        let task = reviewed(&data, Guest::Native);
        task.run(&["rename /data/a /data/t", "rename /data/b /data/a", "rename /data/t /data/b"])
            .ok();
        wasmlsm(&format!("commit {} {first}", task.id)).ok();
        wasmlsm(&format!("commit {}", task.id)).ok();
        let swapped = TempTree::new("b/same=1 b/x/y=2 a/same=3 a/x=4");
        assert_eq!(snapshot(data.root()), snapshot(swapped.root()), "{first}");
    }
}

#[test]
fn a_moved_file_that_changed_outside_stays_where_it_is() {
    let data = TempTree::new("old/a=1");
    let task = reviewed(&data, Guest::Native);
    task.run(&["rename /data/old /data/new"]).ok();
    fs::write(data.path("old/a"), "outside").unwrap();
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("the original has changed meanwhile");
    assert_eq!((&*data.read("old/a"), data.path("new/a").exists()), ("outside", false));
}

#[test]
fn paths_longer_than_path_max_are_reviewed_and_those_past_the_limit_are_refused() {
    for guest in Guests(&[Guest::Module, Guest::P3, Guest::Native]) {
        let data = TempTree::new("");
        let leaves = || run_ok(&format!("find {} -name leaf -printf %s", data.root().display()));
        // The first task's deep tree is part of the second task's original directory.
        for (top, sizes) in [("one", "4"), ("two", "44")] {
            let task = reviewed(&data, guest);
            assert_eq!(task.run(&[&format!("deep /data/{top} 30 200")]).ok(), "ok");
            assert!(wasmlsm(&format!("diff {}", task.id)).ok().contains("+deep"));
            wasmlsm(&format!("commit {}", task.id)).ok();
            assert_eq!(leaves(), sizes);
        }
    }
    let data = TempTree::new("");
    let task = reviewed(&data, Guest::Native);
    task.run(&["deep /data/top 3000 20"]);
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("longer than the 16384 bytes");
    wasmlsm(&format!("discard {}", task.id)).ok();
    assert!(snapshot(data.root()).is_empty());
}

#[test]
fn the_old_name_stays_unless_its_deletion_is_committed() {
    let data = TempTree::new("old/a=1");
    let task = reviewed(&data, Guest::Native);
    task.run(&["rename /data/old /data/new"]).ok();
    wasmlsm(&format!("commit {} /data/new", task.id)).ok();
    assert_eq!([data.read("old/a"), data.read("new/a")], ["1", "1"]);
    wasmlsm(&format!("commit {}", task.id)).ok();
    assert_eq!(snapshot(data.root()), snapshot(TempTree::new("new/a=1").root()));
}

#[test]
fn under_a_rename_the_acl_is_kept_or_the_group_gains_no_access() {
    const ACL_XATTR: &str = "system.posix_acl_access";
    // The ACL gives the owner and user 1234 every permission, and the group and others none.
    let entries: [(u16, u16, u32); 5] =
        [(1, 7, !0), (2, 7, 1234), (4, 0, !0), (16, 7, !0), (32, 0, !0)];
    let mut acl = 2_u32.to_le_bytes().to_vec();
    for (tag, rights, id) in entries {
        acl.extend([&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat());
    }
    let data = TempTree::new("old/inner/changed=1 a/same=2 b/same=3 single=4");
    for name in ["old", "old/inner", "old/inner/changed", "a/same", "single"] {
        rustix::fs::setxattr(data.path(name), ACL_XATTR, &acl, XattrFlags::empty()).unwrap();
    }
    let task = reviewed(&data, Guest::Native);
    let swap = ["rename /data/a /data/t", "rename /data/b /data/a", "rename /data/t /data/b"];
    let others = [
        "rename /data/old /data/new",
        "append /data/new/inner/changed x",
        "rename /data/single /data/moved",
    ];
    task.run(&[swap, others].concat()).ok();
    wasmlsm(&format!("commit {}", task.id)).ok();

    let has_acl =
        |name: &str| rustix::fs::getxattr(data.path(name), ACL_XATTR, &mut [0; 99]).is_ok();
    let names = ["new", "new/inner", "new/inner/changed", "b/same", "a/same", "moved"];
    assert_eq!(names.map(has_acl), [true, true, true, true, false, false]);
    assert_eq!(data.path("moved").metadata().unwrap().mode(), 0o100700);
}
