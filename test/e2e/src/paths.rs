//! Where the build has put things.

use std::path::{Path, PathBuf};

/// The top of the repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("it is in test/e2e").into()
}

/// The folder of the shim and of `wasmlsm`.
pub fn programs() -> PathBuf {
    let own = std::env::current_exe().expect("the program has a path");
    own.ancestors()
        .skip(1)
        .find(|folder| !folder.ends_with("deps"))
        .expect("it is in a folder")
        .into()
}

/// What the `guests` program builds.
pub fn guests() -> PathBuf {
    programs().with_file_name("guests")
}

/// A file of what `hack/fetch` unpacks.
pub fn tool(path: &str) -> PathBuf {
    let file = programs().with_file_name("tools").join(path);
    assert!(file.exists(), "{} is missing: hack/test fetches it", file.display());
    file
}
