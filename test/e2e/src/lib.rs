//! What the end-to-end tests share. They drive real clients, on a node that `hack/isolate` or
//! `hack/vm` has made for them, and fail anywhere else.

mod client;
mod dice;
pub mod differential;
pub mod image;
pub mod node;
pub mod paths;
pub mod records;
mod run;
mod server;
mod session;
mod task;
mod terminal;
mod tree;

pub use client::Client;
pub use dice::Dice;
pub use run::{Outcome, command, eventually, must, run};
pub use server::Server;
pub use session::Session;
pub use task::{Guest, RUNTIME, Task};
pub use terminal::Terminal;
pub use tree::Tree;
