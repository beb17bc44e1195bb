//! Checks that this kernel's verifier accepts the BPF programs from each supported clang.

use wasmlsm_confine::bpf::cgroup;
use wasmlsm_confine::bpf::verify::{self, Objects};
use wasmlsm_e2e::{node, paths};

/// `hack/test` compiles the objects, and names the compilers in `WASMLSM_TEST_CLANGS`.
#[test]
fn every_family_loads_from_each_clang() {
    node::require_test_node();
    let clangs = std::env::var("WASMLSM_TEST_CLANGS").expect("hack/test names the compilers");
    for clang in clangs.split(' ') {
        let directory = paths::programs().with_file_name("bpf").join(clang);
        let report = verify::load_all(Objects::Directory(&directory), true).unwrap().unwrap();
        assert_eq!(
            report.loaded,
            ["guard", "net", "file", "ipc", "watch-file", "watch-net", "watch-ipc"],
            "{clang}: {:#?}",
            report.rejected
        );
        cgroup::verify(Objects::Directory(&directory)).expect(clang);
    }
}
