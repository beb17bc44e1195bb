//! Enforces a [`Plan`](wasmlsm_policy::Plan) with the kernel's mechanisms.
//!
//! - [`files`] resolves the file rules in a container, changes its mounts and builds its Landlock
//!   rulesets. It runs in a root worker of the shim, or in `wasmlsm run`.
//! - [`capabilities`], [`landlock`] and [`seccomp`] are called by the task's process to restrict
//!   itself, and [`compiler`] by the process that compiles a module.
//! - [`bpf`] registers a task's cgroup ([`cgroup2`]) with the BPF LSM or attaches programs to
//!   it, and reads the kernel's events. It needs root.
//! - [`node`] reads the operator's configuration, and the `mount*` modules wrap the kernel's mount
//!   interfaces.

pub mod bpf;
pub mod capabilities;
pub mod cgroup2;
pub mod cluster;
pub mod compiler;
mod deprecated;
mod error;
pub mod files;
pub mod landlock;
pub mod mount;
pub mod mount_api;
pub mod mount_table;
pub mod node;
pub mod seccomp;
mod secret_volume;
#[cfg(test)]
mod test_support;

pub use error::{Error, Result};
