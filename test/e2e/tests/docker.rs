//! Tests through Docker 26 and 28, each with the `daemon.json` that `wasmlsm install` wrote.

use std::fs;
use std::process::Command;

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{Client, TempTree, differential, eventually, node, paths, run_ok};

/// A running Docker daemon. Dropping it kills the daemon, so the two versions never run together.
struct Docker {
    client: Client,
    pid: u32,
}

impl Docker {
    fn start(version: u32) -> Self {
        node::ensure_ready();
        let root = TempTree::new(
            "etc/docker/daemon.json={\"features\":{\"containerd-snapshotter\":true}}",
        );
        run_ok(&format!("wasmlsm install --target docker --root {}", root.root().display()));
        let (tools, home) =
            (paths::tool(&format!("docker{version}/usr")), format!("/var/lib/docker{version}"));
        fs::copy(root.path("etc/docker/daemon.json"), "/run/daemon.json").unwrap();
        let flags = format!(
            "--config-file /run/daemon.json --host unix://{home}.sock --data-root {home} --exec-root {home}-run --pidfile {home}.pid \
             --containerd /run/containerd/containerd.sock --containerd-namespace moby{version} --iptables=false --ip6tables=false \
             --ip-forward=false --ip-masq=false --userland-proxy=false --init-path {}",
            paths::tool("tini/usr/bin/tini-static").display()
        );
        let pid = node::spawn_daemon(
            Command::new(tools.join("sbin/dockerd")).args(flags.split(' ')),
            "/var/log/docker.log",
        );
        let program = format!(
            "{}/bin/docker --config {home}-client --host unix://{home}.sock",
            tools.display()
        );
        let client = Client { program, run_flags: "--runtime wasmlsm --network none".into() };
        eventually("Docker answers", || client.call("info").status == 0);
        assert!(
            client
                .call("info --format {{.ServerVersion}}")
                .ok()
                .starts_with(&format!("{version}."))
        );
        client.call(&format!("load -i {}", client.load_probes())).ok();
        Self { client, pid }
    }

    fn run_layer(&self) -> wasmlsm_e2e::Outcome {
        self.client.call("run --rm --platform wasip1/wasm test.example/layer:1 say+hi")
    }

    fn check_common_commands(&self) {
        self.client.check_common_commands();
        self.client.call(&format!("load -i {}", differential::prepare())).ok();
        differential::compare_client(&self.client, ["runc", "wasmlsm"]);
        self.client
            .call(&format!("run --rm --init {} say+hi", node::PROBES))
            .assert_fails_with("leave `--init` out");
        let native = "run --rm --init --annotation wasmlsm.io/fs-allow=/sbin/docker-init:read;/probe:read --entrypoint /probe";
        assert_eq!(self.client.call(&format!("{native} {} say+hi", node::PROBES)).ok(), "ok hi");
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        node::kill(self.pid.cast_signed());
    }
}

#[test]
fn docker_26_supports_everything_but_wasm_layers_which_get_a_clear_error() {
    let docker = Docker::start(26);
    docker.check_common_commands();
    docker.run_layer().assert_fails_with("put the module in the image's file system");
    node::assert_clean();
}

#[test]
fn docker_28_supports_everything_and_a_request_reaches_a_guest_on_the_bridge() {
    let mut docker = Docker::start(28);
    docker.check_common_commands();
    assert_eq!(docker.run_layer().ok(), "ok hi");
    docker.client.check_application(" --layer", "--platform wasip1/wasm");
    docker.client.check_wasm_layer_survives_retagging("load");
    let module = fs::read(paths::guests().join("probe.wasm")).unwrap();
    docker
        .client
        .call(&format!("load -i {}", Image::artifact("test.example/artifact:1", &module).save()))
        .ok();
    assert_eq!(
        docker
            .client
            .call("run --rm --platform wasip1/wasm test.example/artifact:1 app.wasm say+hi")
            .ok(),
        "ok hi"
    );

    let client = &mut docker.client;
    client.run_flags = "--runtime wasmlsm".into();
    client.call(&format!("run -d --name server --entrypoint /server.wasm {}", node::PROBES)).ok();
    let address =
        client.inspect("server")["NetworkSettings"]["Networks"]["bridge"]["IPAddress"].take();
    assert_eq!(
        run_ok(&format!("curl -sS http://{}:8080/say+reached", address.as_str().unwrap())),
        "ok reached"
    );
    client.call("rm -f server").ok();
    node::assert_clean();
}
