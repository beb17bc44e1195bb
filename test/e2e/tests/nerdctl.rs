//! Tests through nerdctl 2.

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{Client, RUNTIME, node, paths};

fn nerdctl() -> Client {
    node::ensure_ready();
    let program = format!(
        "{} --cni-path {}",
        paths::tool("nerdctl/nerdctl").display(),
        paths::tool("cni/usr/lib/cni").display()
    );
    Client { program, run_flags: format!("--runtime {RUNTIME} --network none --dns 127.0.0.1") }
}

#[test]
fn the_commands_that_a_runc_user_expects_work() {
    let client = nerdctl();
    client.load_probes();
    client.check_common_commands();
    node::assert_clean();
}

#[test]
fn a_wasm_layer_runs_by_itself_and_behind_an_index() {
    let client = nerdctl();
    let module = std::fs::read(paths::guests().join("probe.wasm")).unwrap();
    for (archive, image) in [
        (client.load_probes(), "test.example/layer:1"),
        (Image::behind_index("test.example/index:1", &module).save(), "test.example/index:1"),
    ] {
        client.call(&format!("load --platform wasip1/wasm -i {archive}")).ok();
        assert_eq!(
            client.call(&format!("run --rm --platform wasip1/wasm {image} say+hi list+/")).ok(),
            "ok hi\nEACCES"
        );
    }
    client.check_application(" --layer", "--platform wasip1/wasm");
}

#[test]
fn a_container_keeps_its_wasm_layer_when_the_images_tag_moves() {
    let client = nerdctl();
    client.load_probes();
    client.check_wasm_layer_survives_retagging("load --platform wasip1/wasm");
    node::assert_clean();
}

#[test]
fn a_guest_finds_a_service_through_the_hosts_file_that_nerdctl_updates() {
    let Client { program, .. } = nerdctl();
    let client = Client {
        program: format!("{} {program}", paths::tool("iptables/with").display()),
        run_flags: format!("--runtime {RUNTIME} --dns 127.0.0.1"),
    };
    client.load_probes();
    client.check_service_names("--hostname");
    node::assert_clean();
}
