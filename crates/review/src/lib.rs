//! Changes that are held for review: a task writes to the upper layer of an overlay, and a person
//! decides later what reaches the original.
//!
//! ```text
//! STORE/v1/NANOSECONDS-TASK/about.json    whose it is, and of which folders
//!                           N/baseline    what was in folder N when the task started
//!                           N/upper       what the task has written
//!                           N/done        the changes that have been committed
//! ```
//!
//! `STORE` is the configured directory, or the file system of limited size that is mounted in it.
//!
//! All in `upper` is hostile, and so may the original be. Both are reached through [`tree::Tree`],
//! which follows no link.

#![forbid(unsafe_code)]

mod attributes;
mod baseline;
mod changes;
mod commit;
mod copy_up;
mod error;
mod guard;
mod image;
mod layer;
mod overlay;
mod remove;
mod room;
mod staging;
mod store;
mod tree;
mod written;

pub use changes::{Change, Content, Kind, Obstacle};
pub use error::{Error, Result};
pub use guard::Guard;
pub use layer::Layer;
pub use store::{About, Folder, Marks, Review, mounted_file_systems, reviews};
