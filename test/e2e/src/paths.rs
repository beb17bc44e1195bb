//! The locations of the repository and of the build's outputs.

use std::path::{Path, PathBuf};

/// Returns the root of the repository.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .expect("this package is in test/e2e")
        .into()
}

/// Returns the directory that contains the shim and `wasmlsm`.
pub fn programs() -> PathBuf {
    let executable = std::env::current_exe().expect("the program has a path");
    executable
        .ancestors()
        .skip(1)
        .find(|directory| !directory.ends_with("deps"))
        .expect("the executable is in a directory")
        .into()
}

/// Returns the directory into which the `guests` program builds the test guests.
pub fn guests() -> PathBuf {
    programs().with_file_name("guests")
}

/// Returns the path of a file that `hack/fetch` has unpacked, and panics if it is missing.
pub fn tool(path: &str) -> PathBuf {
    let file = programs().with_file_name("tools").join(path);
    assert!(file.exists(), "{} is missing: hack/test fetches it", file.display());
    file
}
