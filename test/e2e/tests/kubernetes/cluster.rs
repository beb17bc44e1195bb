//! A single-node Kubernetes cluster on which the Helm chart has installed wasmlsm.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Once;

pub use wasmlsm_e2e::cluster::{apply, get, helm, kubectl};
use wasmlsm_e2e::cluster::{control_plane, worker};
use wasmlsm_e2e::image::{self, Image};
use wasmlsm_e2e::{eventually, node, paths, run};

const INSTALLER: &str = "example.com/wasmlsm-installer:0.1.0";

/// containerd starts without the `wasmlsm` handler, which the chart adds later. The `forgetful`
/// handler receives no annotations, as happens when a user adds the runtime by hand and omits
/// `pod_annotations`.
pub fn ensure_ready() {
    static READY: Once = Once::new();
    READY.call_once(|| {
        control_plane::start();
        control_plane::start_controllers();
        node::use_empty_install_dir();
        worker::start_containerd("forgetful", &[]);
        worker::import(&installer_image().save());
        worker::import(&image::probe_layer("test.example/layer:1"));
        worker::start_kubelet();
        install();
    });
}

/// Builds the equivalent of the Dockerfile's installer image from this build and this machine's
/// programs.
fn installer_image() -> Image {
    let mut files = vec![(
        "opt/wasmlsm/install-node".to_owned(),
        paths::repository().join("deploy/install-node"),
    )];
    files.extend(
        ["wasmlsm", "containerd-shim-wasmlsm-v1", "wasmlsm-agent", "kubectl-wasmlsm"]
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
    kubectl("rollout status --namespace kube-system --timeout 200s daemonset/wasmlsm-agent").ok();
}
