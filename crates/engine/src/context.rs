//! The resources and the policy that a guest runs with.

use std::sync::Arc;

use wasmlsm_policy::Preopen;

use crate::gate::Gate;
use crate::tls::TlsRoots;

/// The gate, preopens, working directory and TLS roots that all instances of one guest share.
#[derive(Debug)]
pub struct GuestContext {
    /// The policy check in front of the guest's WASI calls.
    pub gate: Arc<Gate>,
    /// The directories that are preopened for the guest, with `/` first.
    pub preopens: Vec<Preopen>,
    /// The guest's working directory.
    pub cwd: String,
    /// The certificate authorities that the guest's outgoing HTTPS requests trust.
    pub roots: TlsRoots,
}

impl wasmlsm_services::Warn for GuestContext {
    fn warn(&self, line: &str) {
        self.gate.reporter().warn(line);
    }
}
