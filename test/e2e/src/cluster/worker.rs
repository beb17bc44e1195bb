//! The cluster's only node: containerd with its CRI plugin, and the kubelet.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::programs::{API, HOME, daemon};
use crate::image::Image;
use crate::{RUNTIME, node, paths, run_ok};

/// Starts containerd with the shim as the runtime handler `handler`, and imports the test images.
/// The handler receives the pod annotations that match `pod_annotations`.
pub fn start_containerd(handler: &str, pod_annotations: &[&str]) {
    let network = json!({ "cniVersion": "1.0.0", "name": "pods", "plugins": [{ "type": "ptp", "ipam": { "type": "host-local", "subnet": "10.88.0.0/24", "routes": [{ "dst": format!("{API}/32") }] } }] });
    fs::create_dir_all(format!("{HOME}/cni")).unwrap();
    fs::write(format!("{HOME}/cni/pods.conflist"), network.to_string()).unwrap();
    let config = format!(
        "version = 3
         imports = ['conf.d/*.toml']
         plugins.'io.containerd.cri.v1.images'.pinned_images.sandbox = 'test.example/pause:1'
         [plugins.'io.containerd.cri.v1.runtime']
         restrict_oom_score_adj = true
         cni = {{ bin_dirs = ['{}'], conf_dir = '{HOME}/cni' }}
         containerd.runtimes.{handler} = {{ runtime_type = '{RUNTIME}', pod_annotations = {pod_annotations:?} }}",
        paths::tool("cni/usr/lib/cni").display(),
    );
    fs::create_dir_all("/etc/containerd").unwrap();
    fs::write(node::CONFIG, config).unwrap();
    node::ensure_ready();

    let probe = [paths::guests().join("probe")];
    let images = [
        Image::from_guests(node::PROBES, "/probe.wasm"),
        Image::from_guests("example.com/site:1", "/server.wasm"),
        Image::from_files("test.example/pause:1", &["/probe", "sleep 1000000"], &probe),
    ];
    images.into_iter().for_each(|image| import(&image.save()));
}

/// Makes the image in `archive` available to pods.
pub fn import(archive: &str) {
    run_ok(&format!("ctr --namespace k8s.io image import --all-platforms {archive}"));
}

/// Starts the kubelet, which registers the node `node`.
pub fn start_kubelet() {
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
