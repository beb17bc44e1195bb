//! Configuration values, key-value stores and logging for components, through the interfaces of
//! WASI and of Spin.
//!
//! A store is either in the memory of the guest's process, or in a Redis or Valkey server. The
//! guest's process never learns a server's address or password. It sends each operation over a
//! socket to the store process, which runs outside the sandbox.
//!
//! | Modules | Process | Job |
//! |---|---|---|
//! | `interfaces` | The guest's | Define the functions that a component imports |
//! | [`spin_http`] | The guest's | Convert the types of Spin's own HTTP interfaces |
//! | `component`, `warnings` | The guest's | Hold one component's values, and the stores that it may open |
//! | `stores` | The guest's | Keep the stores in memory, and reach the others |
//! | `runtime_config` | The shim's server, or `wasmlsm run` | Read Spin's runtime configuration |
//! | `server` | The store process | Carry out operations in Redis |
//! | `protocol` | All of these | Define the operations, their limits and their encoding |

#![forbid(unsafe_code)]

mod component;
mod interfaces;
mod protocol;
mod runtime_config;
mod server;
pub mod spin_http;
mod stores;
mod warnings;

pub use component::Services;
pub use interfaces::{Caller, ServicesView, Warn, add_to_linker};
pub use runtime_config::RuntimeConfig;
pub use server::{Resolve, StoreServer};
pub use stores::Stores;
