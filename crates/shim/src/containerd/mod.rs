//! The shim's side of containerd's APIs: images, events, runtime features and the shim's socket.
//!
//! The server and the `start` and `delete` actions run this code, all as root. It calls no other
//! directory of this crate.

pub mod events;
pub mod features;
mod identity;
pub mod image;
pub mod socket;
mod ttrpc_call;

pub use identity::{BINARY_NAME, Containerd, EVENTS_ADDRESS, RUNTIME, VERSION, usage};
