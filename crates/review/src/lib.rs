//! Changes that are held for review: a task writes to the upper layer of an overlay, and a person
//! decides later what reaches the original.
//!
//! ```text
//! DIR/v1/NANOSECONDS-TASK/about.json    whose it is, and of which folders
//!                         N/baseline    what was in folder N when the task started
//!                         N/upper       what the task has written, which a commit never changes
//!                         N/done        the changes that have been committed
//! ```
//!
//! All in `upper` is hostile, and so may the original be. Both are reached through [`tree::Tree`],
//! which follows no link.

#![forbid(unsafe_code)]

mod baseline;
mod changes;
mod commit;
mod error;
mod guard;
mod layer;
mod store;
mod tree;

pub use changes::{Change, Content, Kind, Obstacle};
pub use error::{Error, Result};
pub use guard::Guard;
pub use layer::Layer;
pub use store::{About, Folder, Marks, Review, reviews};
