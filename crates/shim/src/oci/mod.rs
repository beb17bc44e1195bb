//! The OCI bundle, and the parts of the runtime spec that more than one process interprets.
//!
//! The server, its workers and the `start` and `delete` actions run this code as root, and init
//! runs it as the spec's user. It may call [`crate::cgroups`] and [`crate::sys`].

pub mod bundle;
pub mod bundle_lock;
mod docker;
pub mod hooks;
pub mod image_policy;
pub mod process;
pub mod seccomp;
