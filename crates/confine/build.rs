//! Compiles `bpf/*.bpf.c`, so that nodes need no compiler.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    let var = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    println!("cargo::rerun-if-changed=../../bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let runs = |clang: &String| Command::new(clang).arg("--version").output().is_ok();
    let clang = env::var("CLANG").ok().or_else(|| {
        let numbered = (13..=22).rev().map(|version| format!("clang-{version}"));
        numbered.chain(["clang".into()]).find(runs)
    });
    let clang = clang.expect("the BPF programs need clang 13 or later: install it, or set CLANG");

    for family in ["guard", "net", "file", "ipc", "watch"] {
        let status = Command::new(&clang)
            .current_dir("../../bpf")
            .args(["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-Wall", "-Werror"])
            // Pins are named for a hash of the objects, which must not depend on the build folder.
            .arg("-fdebug-compilation-dir=.")
            .arg(format!("-ffile-prefix-map={}=libbpf", var("DEP_BPF_INCLUDE")))
            .args(["-I", &var("DEP_BPF_INCLUDE"), "-c", &format!("{family}.bpf.c"), "-o"])
            .arg(Path::new(&var("OUT_DIR")).join(format!("{family}.o")))
            .status();
        assert!(status.is_ok_and(|status| status.success()), "{clang} failed on {family}.bpf.c");
    }
}
