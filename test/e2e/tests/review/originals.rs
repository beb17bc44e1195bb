//! A commit writes only to the same directory that the task saw, and not to a replacement.

use std::fs;

use wasmlsm_e2e::{Guest, TempTree, run_ok};

use crate::{reviewed, snapshot, wasmlsm};

#[test]
fn a_commit_is_refused_while_the_volume_is_unmounted_or_another_is_in_its_place() {
    let (data, images) = (TempTree::new(""), TempTree::new(""));
    let mount_point = data.root().display().to_string();
    // The roots of these two file systems have the same inode number, and usually the same birth
    // time.
    let [volume, other] = ["volume", "other"].map(|name| {
        let image = images.path(name).display().to_string();
        run_ok(&format!("mkfs.ext4 -q {image} 2M"));
        format!("mount -o loop {image} {mount_point}")
    });
    run_ok(&volume);
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/new x"]).ok();
    let commit = || wasmlsm(&format!("commit {}", task.id));

    run_ok(&format!("umount {mount_point}"));
    commit().assert_fails_with("is not the directory that the task saw");
    assert!(snapshot(data.root()).is_empty());
    run_ok(&other);
    commit().assert_fails_with("mount its volume again");
    assert!(!data.path("new").exists());

    run_ok(&format!("umount {mount_point}"));
    run_ok(&volume);
    assert_eq!(commit().ok(), "new      /data/new");
    assert_eq!(data.read("new"), "x");
    run_ok(&format!("umount {mount_point}"));
}

#[test]
fn a_directory_that_was_replaced_is_not_written_to() {
    let data = TempTree::new("inner/ kept/");
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/inner/new x", "create /data/kept/new x"]).ok();
    fs::rename(data.path("inner"), data.path("away")).unwrap();
    data.add("inner/");
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("the original has changed meanwhile");
    assert_eq!(["inner/new", "kept/new"].map(|name| data.path(name).exists()), [false, true]);
    fs::rename(data.path("away"), data.path("inner")).unwrap();
    assert_eq!(wasmlsm(&format!("commit {}", task.id)).ok(), "new      /data/inner/new");
}

#[test]
fn a_review_whose_original_is_gone_can_still_be_discarded() {
    let data = TempTree::new("");
    let task = reviewed(&data, Guest::Native);
    task.run(&["create /data/new x"]).ok();
    drop(data);
    wasmlsm(&format!("commit {}", task.id)).assert_fails_with("The changes stay held");
    wasmlsm(&format!("discard {}", task.id)).ok();
}
