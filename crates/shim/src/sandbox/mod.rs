//! The privileged work that turns a task's policy into a sandbox: mounts, Landlock rulesets, BPF
//! rules and the overlays of a review.
//!
//! All of it runs as root. The jobs [`ResolveEntrypoint`] and [`PrepareSandbox`] run in a worker
//! inside the container's mount namespace, where the image is untrusted input. [`RegisterWithBpf`]
//! runs in a worker on the node. The server runs [`node_directories`] and mounts the overlays of a
//! [`review`], which a worker creates and the teardown unmounts.
//!
//! This code may call [`crate::runtime`], [`crate::worker`] and the shared support directories. The
//! mechanisms themselves are in the crate [`wasmlsm_confine`].

mod bpf;
mod entrypoint;
pub mod node_directories;
mod prepare;
pub mod review;

pub use bpf::RegisterWithBpf;
pub use entrypoint::{ResolveEntrypoint, ResolvedEntrypoint};
pub use prepare::{PrepareSandbox, PreparedSandbox};
