//! The one place that every WASI file and network call passes.
//!
//! [`p1`] and [`p2`] only translate calls; [`files`], [`network`] and [`names`] judge them.

mod files;
mod names;
mod network;
pub(crate) mod p1;
pub(crate) mod p2;
mod reporter;
mod target;

pub(crate) use files::FileGate;
pub use reporter::Reporter;
use wasmlsm_policy::{FileAccess, NetAccess};

use crate::lookup::Resolver;

/// The rules of one task, and where its denials are told.
#[derive(Debug)]
pub struct Gate {
    files: FileAccess,
    network: NetAccess,
    resolver: Option<Resolver>,
    resolved: names::Resolved,
    reporter: Reporter,
}

impl Gate {
    /// A gate that holds these rules. Without a `resolver`, no name has an address.
    pub fn new(
        files: FileAccess,
        network: NetAccess,
        resolver: Option<Resolver>,
        reporter: Reporter,
    ) -> Self {
        Self { files, network, resolver, resolved: names::Resolved::default(), reporter }
    }

    pub(crate) fn reporter(&self) -> &Reporter {
        &self.reporter
    }
}
