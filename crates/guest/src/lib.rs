//! The two processes that handle untrusted Wasm: the one that runs a [`Guest`], and the
//! [`compiler`]. The shim and `wasmlsm run` share this code.
//!
//! Start reading at [`Sandbox`], which has the order in which a process confines itself.

pub mod compiler;
mod deprecated;
pub mod descriptors;
pub mod dns;
mod exit;
mod guest;
pub mod heap;
mod invocation;
mod listener;
mod network_config;
pub mod pagemap;
mod process_limits;
mod sandbox;
pub mod signals;
mod spin;
pub mod stores;
#[cfg(test)]
mod test_support;

#[allow(deprecated)]
pub use deprecated::{Lines, Provisions, names};
pub use exit::{NOT_STARTED, exit};
pub use guest::{Guest, GuestFds};
pub use invocation::Invocation;
pub use network_config::NetworkConfig;
pub use sandbox::{Confined, Sandbox};
