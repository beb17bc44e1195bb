//! Loads Spin applications from the images that `spin registry push` makes.
//!
//! An image is untrusted, and the shim reads it as root. Nothing here parses Wasm, and everything
//! that an image can make large has a limit.
//!
//! | Module | Job |
//! |---|---|
//! | `image` | Finds an image's layers, and checks them against their digests |
//! | `locked` | Parses the locked application, and refuses one that needs what wasmlsm lacks |
//! | `variables` | Gives variables their values, and fills in `{{ templates }}` |
//! | `allowed_hosts` | Parses and matches `allowed_outbound_hosts`, and turns it into rules |
//! | `application` | Combines these with a task's environment into an [`Application`] |
//! | `compile` | Has the components compiled in parallel |
//! | `files` | Unpacks each component's files |
//! | [`http`] | Routes requests, and checks what a component sends, in the guest's process |
//! | `requirements` | Describes what each component asks for |

#![forbid(unsafe_code)]

mod allowed_hosts;
mod application;
mod compile;
mod files;
pub mod http;
mod image;
mod locked;
mod requirements;
mod text;
mod variables;

pub use allowed_hosts::AllowedHosts;
pub use application::{Application, Component, DEFAULT_LISTEN, HttpTrigger, LISTEN_VARIABLE};
pub use image::{Blobs, Image, Layer};
pub use locked::MAX_COMPONENTS;
pub use requirements::{ComponentRequirements, Requirements, VariableRequirements};
