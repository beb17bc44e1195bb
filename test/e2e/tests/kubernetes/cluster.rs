//! A single-node Kubernetes cluster on which the Helm chart has installed wasmlsm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;

use serde_json::{Value, json};
use wasmlsm_e2e::image::{self, Image};
use wasmlsm_e2e::{Outcome, eventually, node, paths, run, run_ok};

const HOME: &str = "/var/lib/cluster";
/// The first address of the service range, where pods expect the API server.
const API: &str = "10.89.0.1";
const INSTALLER: &str = "example.com/wasmlsm-installer:0.1.0";

fn program(name: &str) -> String {
    paths::tool(&format!("kubernetes/env/bin/{name}")).display().to_string()
}

pub fn kubectl(line: &str) -> Outcome {
    run(format!(
        "{} --kubeconfig {HOME}/kubeconfig --cache-dir {HOME}/cache {line}",
        program("kubectl")
    )
    .split(' '))
}

pub fn apply(manifest: &Value) -> Outcome {
    fs::write(format!("{HOME}/manifest.json"), manifest.to_string()).unwrap();
    kubectl(&format!("apply -f {HOME}/manifest.json"))
}

pub fn get(object: &str) -> Value {
    serde_json::from_str(kubectl(&format!("get {object} -o json")).ok()).unwrap()
}

pub fn helm(line: &str) -> String {
    run_ok(&format!(
        "{} --kubeconfig {HOME}/kubeconfig {line} {}",
        program("helm"),
        paths::repository().join("deploy/chart").display()
    ))
}

fn daemon(name: &str, flags: &str) {
    let mut command = Command::new(program(name));
    node::spawn_daemon(
        command.args(flags.split_whitespace()).current_dir(HOME),
        &format!("/var/log/{name}.log"),
    );
}

pub fn ensure_ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        node::require_test_node();
        fs::create_dir_all(HOME).unwrap();
        start_control_plane();
        start_containerd();
        start_kubelet();
        install();
    });
}

fn start_control_plane() {
    run_ok(&format!("ip address add {API}/32 dev lo"));
    run_ok(&format!("openssl genrsa -out {HOME}/accounts.key"));
    let token = run_ok("openssl rand -hex 16");
    fs::write(format!("{HOME}/tokens"), format!("{token},admin,1,system:masters")).unwrap();
    let kubeconfig = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "contexts": [{ "name": "test", "context": { "cluster": "test", "user": "admin" } }],
        "clusters": [{ "name": "test", "cluster": { "server": format!("https://{API}"), "certificate-authority": "pki/apiserver.crt" } }],
        "users": [{ "name": "admin", "user": { "token": token } }],
    });
    fs::write(format!("{HOME}/kubeconfig"), kubeconfig.to_string()).unwrap();

    daemon("etcd", "--unsafe-no-fsync");
    daemon(
        "kube-apiserver",
        &format!(
            "--etcd-servers http://127.0.0.1:2379 --bind-address {API} --advertise-address {API} --secure-port 443 --cert-dir pki
             --service-cluster-ip-range 10.89.0.0/24 --endpoint-reconciler-type none --token-auth-file tokens --authorization-mode RBAC
             --service-account-key-file accounts.key --service-account-signing-key-file accounts.key --allow-privileged
             --service-account-issuer https://{API} --kubelet-preferred-address-types Hostname"
        ),
    );
    eventually("the API server is ready", || kubectl("get --raw /readyz").status == 0);
    let common_flags = "--kubeconfig kubeconfig --leader-elect=false --secure-port 0";
    daemon("kube-controller-manager", &format!("{common_flags} --root-ca-file pki/apiserver.crt"));
    daemon("kube-scheduler", common_flags);
}

/// Starts containerd without the `wasmlsm` handler, which the chart adds later. The `forgetful`
/// handler receives no annotations, as happens when a user adds the runtime by hand and omits
/// `pod_annotations`.
fn start_containerd() {
    let network = json!({ "cniVersion": "1.0.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam": { "type": "host-local", "subnet": "10.88.0.0/24" } }] });
    fs::create_dir_all(format!("{HOME}/cni")).unwrap();
    fs::write(format!("{HOME}/cni/pods.conflist"), network.to_string()).unwrap();
    let config = format!(
        "version = 3
         imports = ['conf.d/*.toml']
         plugins.'io.containerd.cri.v1.images'.pinned_images.sandbox = 'test.example/pause:1'
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         cni = {{ bin_dirs = ['{}'], conf_dir = '{HOME}/cni' }}
         containerd.runtimes.forgetful.runtime_type = '{}'",
        paths::tool("cni/usr/lib/cni").display(),
        wasmlsm_e2e::RUNTIME,
    );
    fs::create_dir_all("/etc/containerd").unwrap();
    fs::write(node::CONFIG, config).unwrap();
    node::use_empty_install_dir();
    node::ensure_ready();

    let probe = [paths::guests().join("probe")];
    let images = [
        Image::from_guests(node::PROBES, "/probe.wasm"),
        Image::from_guests("example.com/site:1", "/server.wasm"),
        Image::from_files("test.example/pause:1", &["/probe", "sleep 1000000"], &probe),
        installer_image(),
    ];
    for archive in
        images.map(Image::save).into_iter().chain([image::probe_layer("test.example/layer:1")])
    {
        run_ok(&format!("ctr --namespace k8s.io image import --all-platforms {archive}"));
    }
}

/// Builds the equivalent of the Dockerfile's installer image from this build and this machine's
/// programs.
fn installer_image() -> Image {
    let mut files = vec![(
        "opt/wasmlsm/install-node".to_owned(),
        paths::repository().join("deploy/install-node"),
    )];
    files.extend(
        ["wasmlsm", "containerd-shim-wasmlsm-v1"]
            .map(|name| (format!("opt/wasmlsm/{name}"), paths::programs().join(name))),
    );
    let tools = ["/bin/sh", "/usr/sbin/chroot"].map(String::from).into_iter();
    let tools =
        tools.chain(["cat", "curl", "dirname", "sleep"].map(|name| format!("/usr/bin/{name}")));
    files.extend(tools.map(|path| (path[1..].to_owned(), PathBuf::from(path))));
    let needed =
        run(["ldd".as_ref()].into_iter().chain(files.iter().map(|(_, path)| path.as_os_str())))
            .stdout;
    let libraries: std::collections::BTreeSet<_> =
        needed.split_whitespace().filter(|word| word.starts_with("/lib")).collect();
    files.extend(libraries.into_iter().map(|path| (path[1..].to_owned(), path.into())));
    Image::from_paths(INSTALLER, &["/opt/wasmlsm/wasmlsm"], &files)
}

fn start_kubelet() {
    // The kubelet would set these sysctls for the whole machine, so files that already have the
    // values are mounted over them.
    let sysctls = "vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
                  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000";
    for (name, value) in sysctls.split(' ').filter_map(|pair| pair.split_once('=')) {
        let stand_in = Path::new(HOME).join(name.replace('/', "."));
        fs::write(&stand_in, value).unwrap();
        run_ok(&format!("mount --bind {} /proc/sys/{name}", stand_in.display()));
    }
    let config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration",
        "address": "127.0.0.1", "authorization": { "mode": "AlwaysAllow" },
        "authentication": { "anonymous": { "enabled": true }, "webhook": { "enabled": false } },
        "cgroupsPerQOS": false, "enforceNodeAllocatable": [], "failCgroupV1": false, "failSwapOn": false,
        "protectKernelDefaults": true, "oomScoreAdj": 0, "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false, "imageGCHighThresholdPercent": 100,
        "evictionHard": { "memory.available": "1Mi" }, "syncFrequency": "3s",
    });
    fs::write(format!("{HOME}/kubelet.json"), config.to_string()).unwrap();
    daemon("kubelet", &format!("--config kubelet.json --kubeconfig kubeconfig --node-ip {API}"));
}

/// Installs the chart. The node has no systemd, so a stand-in for `systemctl` asks this test to
/// restart containerd.
fn install() {
    let systemctl = "/usr/local/bin/systemctl";
    fs::write(
        systemctl,
        "#!/bin/sh\necho \"$*\" >/run/asked; while [ -e /run/asked ]; do sleep 0.1; done",
    )
    .unwrap();
    fs::set_permissions(systemctl, fs::Permissions::from_mode(0o755)).unwrap();
    helm("install --namespace kube-system wasmlsm");

    let is_labelled = || get("node node")["metadata"]["labels"]["wasmlsm.io/runtime"] == "true";
    eventually("the installer wants a restart", || {
        fs::read_to_string("/run/asked").is_ok_and(|request| request == "restart containerd\n")
    });
    assert!(!is_labelled());
    node::restart_containerd();
    fs::remove_file("/run/asked").unwrap();
    eventually("the node is labelled", is_labelled);
}
