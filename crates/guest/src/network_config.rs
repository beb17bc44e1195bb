//! The facts about the node that a Wasm guest's client and server need, and cannot read from within
//! the sandbox.

use std::{fs, io};

use rustix::process::Pid;
use serde::{Deserialize, Serialize};
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::{Action, Protocol};

/// The paths at which Debian, Fedora, SUSE and Alpine keep the node's TLS root certificates.
const NODE_ROOTS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// The TLS roots of a guest, whether it shares the node's network, and its memory limit.
#[derive(Serialize, Deserialize)]
pub struct NetworkConfig {
    /// The TLS root certificates, in PEM.
    pub(crate) roots: String,
    /// Whether the guest is in the node's network namespace.
    pub(crate) on_node_network: bool,
    /// The memory limit that an HTTP server must stay within, in bytes.
    pub(crate) memory_limit: Option<u64>,
}

impl NetworkConfig {
    /// A guest that may connect trusts `ca_certificates` and the node's roots. For any other guest,
    /// no certificates are read.
    pub fn new(network: &NetAccess, ca_certificates: &str, on_node_network: bool) -> Self {
        let mut roots = String::new();
        if network.ever_allows(Action::Connect, Protocol::Tcp) {
            let node_roots = NODE_ROOTS.iter().find_map(|path| read_roots(path));
            roots = format!(
                "{ca_certificates}\n{}",
                String::from_utf8_lossy(&node_roots.unwrap_or_default())
            );
        }
        Self { roots, on_node_network, memory_limit: None }
    }

    /// Adds the memory limit of the cgroup of `process`, which is or will fork the guest's process.
    pub fn with_memory_limit_of(self, process: Pid) -> Self {
        Self { memory_limit: crate::process_limits::memory_limit(process), ..self }
    }
}

/// Returns `None` if the file does not exist. Any other failure to read it is also logged.
fn read_roots(path: &str) -> Option<Vec<u8>> {
    let report = |error: &io::Error| {
        if error.kind() != io::ErrorKind::NotFound {
            log::warn!("cannot read the node's TLS roots in {path}: {error}");
        }
    };
    fs::read(path).inspect_err(report).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::network_access;

    #[test]
    fn only_a_guest_that_may_connect_gets_tls_roots() {
        let roots = |rule| NetworkConfig::new(&network_access(rule), "task's CA", false).roots;
        assert!(roots(Some("connect tcp allowed.test:443")).starts_with("task's CA\n"));
        assert_eq!(roots(None), "");
    }
}
