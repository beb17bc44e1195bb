//! The code that runs inside the container: in its init process, and in each exec'd process.
//!
//! These processes run as the spec's user, with the spec's capabilities and seccomp profile, and
//! with `CAP_DAC_READ_SEARCH` until they have entered their working directory. They receive their
//! sandbox from the server, enter it, and only then run the workload. The exception is
//! [`exec_process`], which starts as root and drops to that state first.
//!
//! This code may call [`crate::protocol`], [`crate::oci`] and [`crate::sys`]. It can reach the
//! server only through the protocol.

mod apparmor;
mod capabilities;
pub mod exec_process;
mod executor;
mod native;
mod terminal;
mod workload;

pub use executor::InitExecutor;
