//! The part of the shim that does runc's job: namespaces, mounts, cgroups and hooks, mostly through
//! libcontainer.
//!
//! It runs as root. The jobs [`BuildContainer`], [`JoinContainer`] and `MountIdmapped` run in
//! workers, and so does [`StartContainer`] if there are `poststart` hooks. The server itself mounts
//! the root file system and brings up the loopback interface. Nothing here knows the task's policy,
//! apart from the check in `spec_fixups/root.rs`.
//!
//! It may call [`crate::worker`], [`crate::oci`], [`crate::cgroups`] and [`crate::sys`], and the
//! processes that it forks continue in [`crate::init`].

mod build;
mod fork;
mod libcontainer_call;
pub mod loopback;
pub mod rootfs;
mod setns;
mod spec_fixups;
mod start;
mod userns;

pub use build::{BuildContainer, prepare_bundle};
pub use fork::ChildFds;
pub use setns::JoinContainer;
pub use spec_fixups::root::RootFixups;
pub use start::StartContainer;
pub use userns::with_file_owner;
