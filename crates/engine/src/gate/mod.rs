//! The one place that every WASI file and network call passes.
//!
//! [`p1`] and [`p2`] only translate calls; [`files`] and [`network`] judge them.

mod files;
mod network;
pub(crate) mod p1;
pub(crate) mod p2;
mod reporter;
mod target;

pub(crate) use files::FileGate;
pub use reporter::Reporter;
use wasmlsm_policy::{FileAccess, NetAccess};

/// The rules of one task, and where its denials are told.
#[derive(Debug)]
pub struct Gate {
    files: FileAccess,
    network: NetAccess,
    reporter: Reporter,
}

impl Gate {
    /// A gate that holds these rules.
    pub fn new(files: FileAccess, network: NetAccess, reporter: Reporter) -> Self {
        Self { files, network, reporter }
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.reporter
    }
}
