//! A review as the first release stored it, with no file system's id and no directory's birth time.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;

type Time = (i64, i64);
/// The mode, owner, inode, size, modification time and change time.
type Stamp = (u32, (u32, u32), u64, u64, Time, Option<Time>);

fn stamp(original: &Path, name: &str) -> (OsString, Stamp) {
    let file = original.join(name).metadata().unwrap();
    let changed = (file.nlink() == 1).then_some((file.ctime(), file.ctime_nsec()));
    let (owner, modified) = ((file.uid(), file.gid()), (file.mtime(), file.mtime_nsec()));
    (name.into(), (file.mode(), owner, file.ino(), file.size(), modified, changed))
}

#[test]
fn it_is_committed_to_its_own_directory_and_to_no_other() {
    let scratch = tempfile::tempdir().unwrap();
    let top = scratch.path().canonicalize().unwrap();
    let (original, held) = (top.join("data"), top.join("reviews/v1/01700000000000000000-edit"));
    for (directory, text) in [(&original, "old"), (&held.join("0/upper"), "new")] {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join("file"), text).unwrap();
    }
    let baseline = vec![stamp(&original, ""), stamp(&original, "file")];
    fs::write(held.join("0/baseline"), rmp_serde::to_vec(&baseline).unwrap()).unwrap();
    let about = json!({
        "namespace": "run", "container": "edit", "task": "edit", "created": 1_700_000_000,
        "folders": [{ "name": "/data", "source": original }], "marks": "user",
    });
    fs::write(held.join("about.json"), about.to_string()).unwrap();
    let review = wasmlsm_review::reviews(&top.join("reviews")).unwrap().remove(0);

    fs::rename(&original, top.join("away")).unwrap();
    fs::create_dir(&original).unwrap();
    let refusal = review.layers().unwrap_err().to_string();
    assert!(refusal.contains("is not the directory that the task saw"), "{refusal}");

    fs::rename(top.join("away"), &original).unwrap();
    let mut layer = review.layers().unwrap().remove(0);
    assert_eq!(layer.commit(layer.changes().unwrap()).unwrap(), []);
    assert_eq!(fs::read_to_string(original.join("file")).unwrap(), "new");
}
