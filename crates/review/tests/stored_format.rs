//! Tests of the stored format of a review: the one that the first release wrote, which has no file
//! system ids and no birth times, and the one that is written now.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde_json::json;
use wasmlsm_audit::Identity;
use wasmlsm_policy::node::Storage;
use wasmlsm_review::{Review, ReviewedDirectory, XattrNamespace};

type Time = (i64, i64);
/// A baseline entry: the mode, owner, inode, size, modification time and change time.
type Fingerprint = (u32, (u32, u32), u64, u64, Time, Option<Time>);

fn fingerprint(original: &Path, name: &str) -> (OsString, Fingerprint) {
    let file = original.join(name).metadata().unwrap();
    let changed = (file.nlink() == 1).then_some((file.ctime(), file.ctime_nsec()));
    let (owner, modified) = ((file.uid(), file.gid()), (file.mtime(), file.mtime_nsec()));
    (name.into(), (file.mode(), owner, file.ino(), file.size(), modified, changed))
}

#[test]
fn a_first_format_review_is_committed_only_to_the_directory_that_the_task_saw() {
    let scratch = tempfile::tempdir().unwrap();
    let root = scratch.path().canonicalize().unwrap();
    let (original, review_dir) =
        (root.join("data"), root.join("reviews/v1/01700000000000000000-edit"));
    for (directory, text) in [(&original, "old"), (&review_dir.join("0/upper"), "new")] {
        fs::create_dir_all(directory).unwrap();
        fs::write(directory.join("file"), text).unwrap();
    }
    let baseline = vec![fingerprint(&original, ""), fingerprint(&original, "file")];
    fs::write(review_dir.join("0/baseline"), rmp_serde::to_vec(&baseline).unwrap()).unwrap();
    let about = json!({
        "namespace": "run", "container": "edit", "task": "edit", "created": 1_700_000_000,
        "folders": [{ "name": "/data", "source": original }], "marks": "user",
    });
    fs::write(review_dir.join("about.json"), about.to_string()).unwrap();
    let review = wasmlsm_review::reviews(&root.join("reviews")).unwrap().remove(0);

    fs::rename(&original, root.join("away")).unwrap();
    fs::create_dir(&original).unwrap();
    let refusal = review.layers().unwrap_err().to_string();
    assert!(refusal.contains("is not the directory that the task saw"), "{refusal}");

    fs::rename(root.join("away"), &original).unwrap();
    let mut layer = review.layers().unwrap().remove(0);
    assert_eq!(layer.commit(layer.changes().unwrap()).unwrap(), []);
    assert_eq!(fs::read_to_string(original.join("file")).unwrap(), "new");
}

#[test]
fn a_new_review_stores_its_metadata_under_the_keys_of_version_1() {
    let scratch = tempfile::tempdir().unwrap();
    let original = scratch.path().canonicalize().unwrap().join("data");
    fs::create_dir(&original).unwrap();
    let storage = Storage { dir: scratch.path().join("reviews"), max_size: 1 << 30 };
    let directories = vec![ReviewedDirectory::new("/data".as_ref(), &original).unwrap()];
    let review =
        Review::create(&storage, Identity::default(), directories, XattrNamespace::User).unwrap();

    let stored = fs::read_to_string(review.path().join("about.json")).unwrap();
    let expected_start = format!(
        r#"{{"namespace":"","container":"","task":"","created":{},"folders":[{{"name":"/data","source":{}}}],"marks":"user","file_systems":[["#,
        review.about.created,
        json!(original),
    );
    assert!(stored.starts_with(&expected_start), "{stored}");
}
