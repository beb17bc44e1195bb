//! Passes Wasmtime's exact version to the crate, because Wasmtime itself does not export it.

fn main() {
    println!("cargo::rerun-if-changed=../../Cargo.lock");
    let lock = std::fs::read_to_string("../../Cargo.lock").expect("the workspace has a lock file");
    let mut lines = lock.lines().skip_while(|line| *line != r#"name = "wasmtime""#);
    let version = lines.nth(1).and_then(|line| line.split('"').nth(1));
    println!(
        "cargo::rustc-env=WASMTIME_VERSION={}",
        version.expect("wasmtime is in the lock file")
    );
}
