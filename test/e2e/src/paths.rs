//! The locations of the repository, the build's outputs and the programs under test.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use crate::environment::required_env;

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

/// Returns the `PATH` for every program that runs on the node.
pub fn search_path() -> OsString {
    let containerd =
        tool(&format!("containerd{}/usr/bin", required_env("WASMLSM_TEST_CONTAINERD")));
    // A test of the installer must run the installed shim and not the one in the build directory.
    let installed = Path::new("/usr/local/bin").into();
    let binaries = if has_install_dir() { installed } else { programs() };
    std::env::join_paths([binaries, containerd, "/usr/sbin".into(), "/usr/bin".into()])
        .expect("no colon")
}

/// Returns whether a test has mounted an empty `/usr/local/bin` to install into.
fn has_install_dir() -> bool {
    fs::read_to_string("/proc/self/mounts").unwrap().contains("installed /usr/local/bin ")
}
