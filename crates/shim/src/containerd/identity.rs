//! The names by which containerd knows this shim, and by which the shim knows its containerd.

/// The name that clients pass to `--runtime`.
pub const RUNTIME: &str = "io.containerd.wasmlsm.v1";
pub const BINARY_NAME: &str = env!("CARGO_PKG_NAME");
pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The environment variable that names containerd's ttrpc socket, to which events are sent.
pub const EVENTS_ADDRESS: &str = "TTRPC_ADDRESS";

/// The containerd instance and namespace that a shim serves.
#[derive(Debug, Clone)]
pub struct Containerd {
    /// The path of containerd's gRPC socket.
    pub address: String,
    pub namespace: String,
}

/// The message for somebody who runs the shim by hand.
pub fn usage() -> String {
    format!("{BINARY_NAME} is started by containerd: use `ctr run --runtime {RUNTIME} …`")
}
