//! Changes that are held for review, through `ctr`.

mod committing;
mod holding;
mod originals;
mod renames;
mod room;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_e2e::{Guest, Outcome, Task, Tree, run};

/// `guest` with `data` at `/data`, writable and under review.
fn reviewed(data: &Tree, guest: Guest) -> Task {
    Task::new(guest)
        .mount(data.root(), "/data")
        .with("fs-allow", "/data:rw")
        .with("fs-review", "/data")
}

fn wasmlsm(line: &str) -> Outcome {
    run(["wasmlsm"].into_iter().chain(line.split(' ')))
}

/// All that is beneath `root`, each with its type, mode and content.
fn snapshot(root: &Path) -> BTreeMap<PathBuf, String> {
    let (mut all, mut folders) = (BTreeMap::new(), vec![root.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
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
            folders.extend(status.is_dir().then_some(path));
        }
    }
    all
}
