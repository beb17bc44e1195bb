//! Tests through `ctr` of `fs-review`, which holds a task's changes to a volume for review.

mod committing;
mod held_changes;
mod originals;
mod renames;
mod size_limit;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_e2e::{Guest, Outcome, Task, TempTree, run};

/// Returns a task that runs `guest` with `data` mounted at `/data`, writable and under review.
fn reviewed(data: &TempTree, guest: Guest) -> Task {
    Task::new(guest)
        .mount(data.root(), "/data")
        .with("fs-allow", "/data:rw")
        .with("fs-review", "/data")
}

fn wasmlsm(line: &str) -> Outcome {
    run(["wasmlsm"].into_iter().chain(line.split(' ')))
}

/// Returns every path beneath `root`, with its type, mode and content.
fn snapshot(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut directories) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(directory) = directories.pop() {
        for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
            let status = path.symlink_metadata().unwrap();
            let content = match path.read_link() {
                Ok(target) => target.display().to_string(),
                Err(_) if status.is_file() => fs::read_to_string(&path).unwrap(),
                Err(_) => String::new(),
            };
            all.insert(
                path.strip_prefix(root).unwrap().into(),
                format!("{:o} {content}", status.mode()),
            );
            directories.extend(status.is_dir().then_some(path));
        }
    }
    all
}
