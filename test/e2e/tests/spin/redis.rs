//! Debian's Redis as a daemon of the test node, and a runtime configuration that names it.

use std::fs;
use std::process::Command;

use rustix::process::{Pid, Signal};
use wasmlsm_e2e::{Task, TempTree, eventually, node, paths, run, run_ok};

pub const PASSWORD: &str = "swordfish-1f7c";
/// The server's name, which [`config_files`] adds to the node's `/etc/hosts`.
pub const HOST: &str = "hidden-name.test";
pub const PORT: u16 = 6390;
pub const TLS_PORT: u16 = 6391;

/// A running server. Dropping it kills the server.
pub struct Redis {
    pid: i32,
    /// The start of a command line that runs in the server's network namespace and root directory.
    prefix: String,
}

impl Redis {
    pub fn start() -> Self {
        Self::start_in(std::process::id().cast_signed(), "")
    }

    /// Also listens for TLS, with a certificate for [`HOST`] from the authority `ca.pem` in `files`.
    pub fn start_with_tls(files: &TempTree) -> Self {
        let (at, inside) = (files.root().display(), paths::tool("debian-services/tmp"));
        let new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -noenc";
        run_ok(&format!("{new} -subj /CN=authority -keyout {at}/ca.key -out {at}/ca.pem"));
        run_ok(&format!(
            "{new} -subj /CN=redis -CA {at}/ca.pem -CAkey {at}/ca.key -keyout {at}/key.pem -out {at}/cert.pem \
             -addext subjectAltName=DNS:{HOST} -addext basicConstraints=CA:FALSE"
        ));
        run_ok(&format!("mount --bind {at} {}", inside.display()));
        let flags = format!(
            "--tls-port {TLS_PORT} --tls-cert-file /tmp/cert.pem --tls-key-file /tmp/key.pem --tls-auth-clients no"
        );
        let redis = Self::start_in(std::process::id().cast_signed(), &flags);
        run_ok(&format!("umount {}", inside.display()));
        redis
    }

    /// Starts a server in the network namespace of `process`, and waits until it answers.
    pub fn start_in(process: i32, flags: &str) -> Self {
        let root = paths::tool("debian-services");
        let prefix = format!("nsenter --net --target {process} chroot {}", root.display());
        let line = format!("{prefix} redis-server --port {PORT} --requirepass {PASSWORD} {flags}");
        let mut command = Command::new("env");
        command.args(line.split_whitespace()).args(["--save", ""]);
        let pid = node::spawn_daemon(&mut command, "/var/log/redis.log").cast_signed();
        let redis = Self { pid, prefix };
        eventually("Redis answers", || {
            let log = fs::read_to_string("/var/log/redis.log").unwrap();
            assert!(fs::exists(format!("/proc/{pid}")).unwrap(), "{log}");
            redis.ask("PING") == "PONG"
        });
        redis
    }

    /// Sends a command with `redis-cli`, and returns the reply.
    pub fn ask(&self, command: &str) -> String {
        let line = format!("{} redis-cli -p {PORT} -a {PASSWORD} {command}", self.prefix);
        run(line.split(' ')).stdout.trim().into()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(Pid::from_raw(self.pid).unwrap(), signal).unwrap();
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        node::kill(self.pid);
    }
}

pub fn url() -> String {
    format!("redis://:{PASSWORD}@{HOST}:{PORT}")
}

/// Writes `config.toml`, which has the store `shared` at `url` and the store `scratch` in memory,
/// and `hosts`, which has [`HOST`].
pub fn config_files(url: &str) -> TempTree {
    let files = TempTree::new("");
    let config = format!(
        "[key_value_store.shared]\ntype = 'redis'\nurl = '{url}'\n[key_value_store.scratch]\ntype = 'spin'\n"
    );
    fs::write(files.path("config.toml"), config).unwrap();
    let (hosts, line) = (fs::read_to_string("/etc/hosts").unwrap(), format!("127.0.0.1 {HOST}\n"));
    // `ctr run --net-host` mounts the node's file over any other.
    fs::write("/etc/hosts", hosts.replace(&line, "") + &line).unwrap();
    fs::write(files.path("hosts"), line).unwrap();
    files
}

/// Mounts the files of [`config_files`] as SpinKube and the kubelet do.
pub fn with_config(task: Task, files: &TempTree) -> Task {
    task.mount_read_only(files.path("config.toml"), "/runtime-config.toml")
        .mount_read_only(files.path("hosts"), "/etc/hosts")
}
