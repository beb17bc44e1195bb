//! From a [`Plan`](wasmlsm_policy::Plan) to the kernel: mounts, Landlock, seccomp and the BPF LSM.

pub mod bpf;
pub mod capabilities;
pub mod cgroup2;
pub mod compiler;
mod error;
pub mod files;
pub mod landlock;
pub mod mount;
pub mod mount_api;
pub mod mount_table;
pub mod node;
pub mod seccomp;

pub use error::{Error, Result};
