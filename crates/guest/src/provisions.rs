//! What a Wasm guest's process is given, besides its rules.

use std::os::fd::OwnedFd;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use wasmlsm_audit::Outlet;
use wasmlsm_policy::NetAccess;
use wasmlsm_policy::rule::{Action, Protocol};

/// Where Debian, Fedora, SUSE and Alpine keep the node's TLS roots.
const NODE_ROOTS: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// What it must know of the node.
#[derive(Serialize, Deserialize)]
pub struct Provisions {
    /// TLS roots, in PEM.
    pub(crate) roots: String,
    pub(crate) on_node_network: bool,
}

impl Provisions {
    /// A guest that may connect trusts `own_roots` and the node's.
    pub fn new(network: &NetAccess, own_roots: &str, on_node_network: bool) -> Self {
        let mut roots = String::new();
        if network.ever_allows(Action::Connect, Protocol::Tcp) {
            let of_node = NODE_ROOTS.iter().find_map(|path| read_roots(path));
            roots =
                format!("{own_roots}\n{}", String::from_utf8_lossy(&of_node.unwrap_or_default()));
        }
        Self { roots, on_node_network }
    }
}

/// `None` if the node keeps its roots elsewhere, or if they cannot be read, which is logged.
fn read_roots(path: &str) -> Option<Vec<u8>> {
    let report = |error: &io::Error| {
        if error.kind() != io::ErrorKind::NotFound {
            log::warn!("cannot read the node's TLS roots in {path}: {error}");
        }
    };
    fs::read(path).inspect_err(report).ok()
}

/// Its descriptors.
pub struct Lines {
    /// The folder of its cache entry.
    pub entry: OwnedFd,
    /// To its recorder.
    pub outlet: Outlet,
    /// From [`crate::names::serve`], if it may look names up.
    pub resolver: Option<OwnedFd>,
    /// The Landlock ruleset that it enters when it is tainted.
    pub taint_ruleset: Option<OwnedFd>,
}
