//! Wasmtime as a runwasi engine, with a gate before every file and network call of the guest.
//!
//! The gate is ordinary runtime code, and the kernel's layers do not rely on it. It makes rules
//! exact where they cannot, and it is how a denial gets its message.

pub mod cache;
mod code;
mod compiler;
#[cfg(all(feature = "escape", debug_assertions))]
mod escape;
mod functions;
mod gate;
mod host;
pub mod lookup;
pub mod progress;
pub mod review;
mod sandbox;
mod server;
mod tls;

pub use code::Code;
pub use compiler::{WasmCompiler, compile_with};
pub use functions::Functions;
pub use gate::{Gate, Reporter};
pub use sandbox::{TRAP_STATUS, WasmSandbox, World};
pub use server::Listener;
pub use tls::Roots;

/// The version of Wasmtime in this build.
pub const WASMTIME_VERSION: &str = env!("WASMTIME_VERSION");
