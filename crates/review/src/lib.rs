//! Reviews: a task's changes to a directory are held back until a person commits or discards them.
//!
//! The task writes to the upper layer of an overlay mount. The real directory, which this crate
//! calls the original, is the lower layer and changes only in a commit. A review is stored like
//! this:
//!
//! ```text
//! STORE/v1/NANOSECONDS-TASK/about.json    the task's identity and the reviewed directories
//!                           N/baseline    the files in directory N when the task started
//!                           N/upper       the overlay's upper layer, with the task's writes
//!                           N/done        the journal of the changes that have been committed
//! ```
//!
//! `STORE` is the configured directory, or a file system of limited size that is mounted in it.
//!
//! Everything in `upper` is untrusted, and the original may be too. Both are accessed through
//! `tree::Tree`, which never follows a symlink.

#![forbid(unsafe_code)]

mod baseline;
mod change;
mod commit;
mod copy_up;
mod deprecated;
mod diff;
mod disk_image;
mod error;
mod layer;
mod lifecycle;
mod metadata;
mod overlay;
mod quota;
mod quota_monitor;
mod remove;
mod staging;
mod store;
mod tree;
mod upper_layer;
mod xattrs;

pub use change::{Change, ChangeKind, Content, Obstacle};
pub use deprecated::*;
pub use error::{Error, Result};
pub use layer::Layer;
pub use metadata::{ReviewMetadata, ReviewedDirectory, XattrNamespace};
pub use quota_monitor::QuotaMonitor;
pub use store::{Review, mounted_file_systems, reviews};
