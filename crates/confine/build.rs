//! Compiles `bpf/NAME.bpf.c` to `NAME.o` and generates `NAME.skel.rs`, both in `OUT_DIR`.
//!
//! The objects are embedded in the crate, so a node needs no compiler. `hack/test` also runs this
//! script by hand to compile them with other versions of clang, and sets only `CLANG`, `OUT_DIR`
//! and `DEP_BPF_INCLUDE`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use libbpf_cargo::SkeletonBuilder;

const SOURCE_DIRECTORY: &str = "../../bpf";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE_DIRECTORY}");
    println!("cargo::rerun-if-env-changed=CLANG");
    let var = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    let (out_dir, libbpf_headers) = (PathBuf::from(var("OUT_DIR")), var("DEP_BPF_INCLUDE"));
    let clang =
        find_clang().expect("the BPF programs need clang 13 or later: install it, or set CLANG");

    // The pins are named for a hash of the objects, so no absolute path may end up in their debug
    // information. The sources are therefore named relative to the working directory, and the path
    // of the headers is replaced. These headers take precedence over the copy that libbpf-cargo
    // puts in a temporary directory with a random name.
    env::set_current_dir(SOURCE_DIRECTORY).expect("the repository has a bpf directory");
    let prefix_map = format!("-ffile-prefix-map={libbpf_headers}=libbpf");
    let path_flags = ["-fdebug-compilation-dir=.", &prefix_map, "-I", &libbpf_headers];
    // libbpf-cargo adds `-g -O2 -target bpf`. That target has the build machine's byte order.
    let flags = ["-mlittle-endian", "-mcpu=v3", "-Wall", "-Werror"];

    for name in ["guard", "net", "file", "ipc", "watch", "cgroup"] {
        SkeletonBuilder::new()
            .source(format!("{name}.bpf.c"))
            .obj(out_dir.join(format!("{name}.o")))
            .reference_obj(true)
            .clang(&clang)
            .clang_args(flags.iter().chain(&path_flags))
            // libbpf-cargo skips formatting if rustfmt is not found, but fails if it finds rustup's
            // proxy without the component, as in the official Rust images.
            .rustfmt("/nonexistent/rustfmt")
            .build_and_generate(out_dir.join(format!("{name}.skel.rs")))
            .unwrap_or_else(|error| panic!("cannot build {name}.bpf.c with {clang}: {error:#}"));
    }
}

/// `$CLANG` if it is set, or else the newest `clang-N` that runs, or else `clang`.
fn find_clang() -> Option<String> {
    let runs = |clang: &String| Command::new(clang).arg("--version").output().is_ok();
    env::var("CLANG").ok().or_else(|| {
        let numbered = (13..=22).rev().map(|version| format!("clang-{version}"));
        numbered.chain(["clang".into()]).find(runs)
    })
}
