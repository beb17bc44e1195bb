//! Tests through Docker 26 and 28, each with the `daemon.json` that `wasmlsm install` wrote.

use std::fs;
use std::process::Command;

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::spin::{SpinApp, SpinComponent};
use wasmlsm_e2e::{Client, TempTree, differential, eventually, node, paths, run, run_ok};

/// A running Docker daemon. Dropping it kills the daemon, so the two versions never run together.
struct Docker {
    client: Client,
    pid: u32,
    version: u32,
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
        // Docker redirects 127.0.0.11 to its embedded resolver with iptables, in each container's
        // own network namespace.
        let pid = node::spawn_daemon(
            Command::new(paths::tool("iptables/with"))
                .arg(tools.join("sbin/dockerd"))
                .args(flags.split(' ')),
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
        Self { client, pid, version }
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

    /// The container is gone by the time of `learn`, and an earlier one had the same name.
    fn check_learning_by_name(&self) {
        for file in ["/p3.wasm", "/probe"] {
            let flags = "--rm --name web --annotation wasmlsm.io/mode=audit";
            self.client.call(&format!("run {flags} {} open+{file}", node::PROBES)).ok();
        }
        let namespace = format!("--namespace moby{}", self.version);
        let learned = run_ok(&format!("wasmlsm learn web {namespace} --format annotations"));
        assert_eq!(learned, "--annotation 'wasmlsm.io/fs-allow=/probe:R'");
    }

    fn check_compose(&self) {
        let project = TempTree::new("key=s");
        let file = format!(
            "name: shop
services:
  api:
    image: {}
    runtime: wasmlsm
    network_mode: none
    command: [open /probe]
    annotations: {{wasmlsm.io/mode: audit, wasmlsm.io/fs-allow: '/run:ro', wasmlsm.io/fs-deny: '/run/secrets/denied:*'}}
    secrets: [mounted, copied, denied]
secrets:
  mounted: {{file: key}}
  denied: {{file: denied}}
  copied: {{environment: PATH}}",
            node::PROBES
        );
        project.add("denied=s");
        fs::write(project.path("compose.yaml"), file).unwrap();
        let compose = |line: &str| {
            run(format!(
                "env DOCKER_HOST=unix:///var/lib/docker{0}.sock DOCKER_CONFIG=/var/lib/docker{0}-client {1} --file {2} {line}",
                self.version,
                paths::tool("compose/usr/libexec/docker/cli-plugins/docker-compose").display(),
                project.path("compose.yaml").display()
            )
            .split(' '))
        };
        let started = compose("up --pull never --exit-code-from api");
        started.ok();
        compose("down").ok();
        let checked =
            run(["wasmlsm".as_ref(), "check".as_ref(), project.path("compose.yaml").as_os_str()]);
        assert_eq!(checked.ok(), "ok: api");
        for output in [started.stdout + &started.stderr, checked.stderr] {
            let is_warned =
                |name| output.contains(&format!("includes the secret volume /run/secrets/{name}"));
            assert_eq!(
                ["mounted", "copied", "denied"].map(is_warned),
                [true, true, false],
                "{output}"
            );
        }
        for name in ["api", "shop/api", "shop-api-1"] {
            assert!(run_ok(&format!("wasmlsm learn {name}")).contains("/probe:R"));
        }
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
    docker.check_learning_by_name();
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

#[test]
fn docker_28_runs_a_spin_application_and_restarts_it() {
    let mut docker = Docker::start(28);
    let client = &mut docker.client;
    let component = SpinComponent::new("web", &paths::guests().join("server.wasm"));
    let image =
        SpinApp::new("docker").component(component.route("/...").file("page", "hi")).build();
    client.run_flags = "--runtime wasmlsm".into();
    client.call(&format!("load -i {}", image.save())).ok();
    let create = format!("run -d --name spin --platform wasip1/wasm {} /", image.reference());
    for start in [&create, "restart spin"] {
        client.call(start).ok();
        let networks = client.inspect("spin")["NetworkSettings"]["Networks"].take();
        let address = networks["bridge"]["IPAddress"].as_str().unwrap();
        assert_eq!(run_ok(&format!("curl -sS http://{address}/read+/page")), "ok hi");
    }
    client.call("rm -f spin").ok();
    node::assert_clean();
}

#[test]
fn a_guest_finds_a_service_through_dockers_embedded_resolver() {
    for version in [26, 28] {
        let mut docker = Docker::start(version);
        docker.client.run_flags = "--runtime wasmlsm".into();
        docker.client.check_service_names("--network-alias");
    }
    node::assert_clean();
}

#[test]
fn learn_takes_docker_and_compose_names_and_compose_secrets_get_warnings() {
    let docker = Docker::start(28);
    docker.check_learning_by_name();
    docker.check_compose();
    node::assert_clean();
}
