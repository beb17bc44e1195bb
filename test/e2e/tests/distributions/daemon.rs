//! A real containerd, started with the files and flags that a distribution gives it.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use wasmlsm_e2e::image::Image;
use wasmlsm_e2e::{Outcome, RUNTIME, eventually, node, paths, run, run_ok};

pub const SHIM: &str = "containerd-shim-wasmlsm-v1";
pub const PAUSE: &str = "test.example/pause:1";

/// A stand-in for `systemctl`, since the test node has no systemd. A service is a script that ends
/// by running containerd.
const SYSTEMCTL: &str = r#"#!/bin/sh
[ "$1" != --quiet ] || exec test -e "/run/services/$3"
service=/run/services/$2
if [ -e "$service.pid" ]; then
    kill -9 "$(cat "$service.pid")"
    while [ -e "/proc/$(cat "$service.pid")" ]; do sleep 0.05; done
    rm "$service.pid"
fi
[ "$1" = restart ] || exit 0
echo "$2" >>/run/restarts
"$service" </dev/null >>/var/log/containerd.log 2>&1 &
echo $! >"$service.pid"
"#;

pub fn write(path: impl AsRef<Path>, text: &str) {
    node::require_test_node();
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn write_script(path: &str, text: &str) {
    write(path, text);
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

pub fn containerd(version: u32) -> PathBuf {
    paths::tool(&format!("containerd{version}/usr/bin/containerd"))
}

/// Makes containerd `version` available in `directory`, as a symlink.
pub fn unpack(version: u32, directory: &str) {
    fs::create_dir_all(directory).unwrap();
    symlink(containerd(version), Path::new(directory).join("containerd")).unwrap();
}

/// Runs the build's `wasmlsm`, which is not on the node's PATH.
pub fn wasmlsm(line: &str) -> Outcome {
    run(format!("{} {line}", paths::programs().join("wasmlsm").display()).split(' '))
}

/// Returns the pid and program path of each running shim.
pub fn shims() -> Vec<(i32, String)> {
    let processes = run_ok("ps -e -ww -o pid=,args=");
    let parse = |line: &str| {
        let mut words = line.split_whitespace();
        Some((
            words.next()?.parse().ok()?,
            words.next().filter(|word| word.ends_with(SHIM))?.into(),
        ))
    };
    processes.lines().filter_map(parse).collect()
}

/// A running containerd service. Dropping it stops the service and removes its files.
pub struct Daemon {
    service: String,
    socket: String,
    /// The space-separated paths to remove when the test ends.
    files: String,
}

impl Daemon {
    /// Defines `service` as the shell script `script`, and starts it.
    pub fn start(service: &str, script: &str, socket: &str, files: &str) -> Self {
        static READY: Once = Once::new();
        READY.call_once(|| {
            node::use_empty_install_dir();
            write_script("/usr/local/bin/systemctl", SYSTEMCTL);
        });
        write_script(&format!("/run/services/{service}"), &format!("#!/bin/sh\nset -e\n{script}"));
        let daemon = Self { service: service.into(), socket: socket.into(), files: files.into() };
        daemon.restart();
        write("/run/restarts", "");
        daemon
    }

    pub fn restart(&self) {
        run_ok(&format!("systemctl restart {}", self.service));
        self.wait();
    }

    pub fn wait(&self) {
        eventually("the CRI answers", || {
            Path::new(&self.socket).exists() && self.call("Status", &[]).is_ok()
        });
    }

    /// Returns how often the service has been restarted since it was first started.
    pub fn restarts(&self) -> usize {
        fs::read_to_string("/run/restarts")
            .unwrap()
            .lines()
            .filter(|line| *line == self.service)
            .count()
    }

    pub fn ctr(&self, line: &str) -> Outcome {
        // The older client works with both versions of containerd.
        let ctr = paths::tool("containerd1/usr/bin/ctr");
        run(format!("{} --address {} --namespace k8s.io {line}", ctr.display(), self.socket)
            .split(' '))
    }

    /// Returns the CRI's verbose status, which includes its configuration.
    pub fn status(&self) -> String {
        String::from_utf8_lossy(&self.call("Status", &[1 << 3, 1]).unwrap()).into()
    }

    /// Starts the pod `default/NAME` under wasmlsm, as the kubelet would, and returns its id.
    pub fn run_pod(&self, name: &str) -> Result<String, String> {
        static ARCHIVE: OnceLock<String> = OnceLock::new();
        let archive = ARCHIVE.get_or_init(|| {
            Image::from_files(PAUSE, &["/probe", "sleep 1000000"], &[paths::guests().join("probe")])
                .save()
        });
        self.ctr(&format!("image import {archive}")).ok();
        eventually("the CRI knows the image", || {
            let images = self.call_service("ImageService/ListImages", &[]).unwrap();
            String::from_utf8_lossy(&images).contains(PAUSE)
        });
        let metadata = [field(1, name), field(2, name), field(3, "default")].concat();
        let host_network = field(2, field(1, [1 << 3, 2]));
        let config = [field(1, metadata), field(8, host_network)].concat();
        let response =
            self.call("RunPodSandbox", &[field(1, config), field(2, "wasmlsm")].concat())?;
        Ok(String::from_utf8_lossy(&response[2..]).into())
    }

    pub fn remove_pod(&self, id: &str) {
        self.call("StopPodSandbox", &field(1, id)).unwrap();
        self.call("RemovePodSandbox", &field(1, id)).unwrap();
        eventually("its shim has ended", || shims().is_empty());
    }

    /// Starts a task with `ctr`, which names the runtime directly. [`Self::run_pod`] must have been
    /// called, since it imports the image.
    pub fn run_task(&self, id: &str) {
        self.ctr(&format!("run --detach --null-io --runtime {RUNTIME} {PAUSE} {id}")).ok();
    }

    fn call(&self, method: &str, request: &[u8]) -> Result<Vec<u8>, String> {
        self.call_service(&format!("RuntimeService/{method}"), request)
    }

    /// Makes one gRPC call. Returns the response message, or the headers that contain the error.
    fn call_service(&self, method: &str, request: &[u8]) -> Result<Vec<u8>, String> {
        let length = u32::try_from(request.len()).unwrap().to_be_bytes();
        fs::write("/run/request", [&[0], &length[..], request].concat()).unwrap();
        let line = format!(
            "curl --silent --http2-prior-knowledge --unix-socket {} --header content-type:application/grpc \
             --data-binary @/run/request --dump-header - --output /run/answer http://localhost/runtime.v1.{method}",
            self.socket
        );
        let headers = run(line.split_whitespace()).stdout;
        if headers.contains("grpc-status: 0") {
            Ok(fs::read("/run/answer").unwrap().split_off(5))
        } else {
            Err(headers)
        }
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        run(["systemctl", "stop", &self.service]);
        let files = Vec::from_iter(self.files.split(' '));
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        for mount_point in mounts.lines().rev().filter_map(|line| line.split(' ').nth(1)) {
            if files.iter().any(|file| mount_point.starts_with(file)) {
                run(["umount", "--lazy", mount_point]);
            }
        }
        let service = format!("/run/services/{}", self.service);
        run([&["rm", "-rf", "--one-file-system", &service], &files[..]].concat());
    }
}

/// Encodes a protobuf string or message field of under 128 bytes.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let value = value.as_ref();
    [&[number << 3 | 2, u8::try_from(value.len()).unwrap()], value].concat()
}
