//! Learns a policy from audit events: the narrowest policy under which all of them would be
//! allowed in the next run too.
//!
//! A rule has to be wider than an event if the next run will have another file name, process id or
//! port. If the policy has too many rules, file rules are also folded, which means that several
//! rules are replaced by one rule on a directory above them. Both are reported in [`Learned`].

mod cautions;
mod error;
mod files;
mod fold;
pub mod format;
mod learner;
mod network;
mod resource;
mod stand_ins;
mod volatile;

pub use error::Error;
pub use fold::Widening;
pub use format::Resource;
pub use learner::{Learned, Learner};
pub use resource::{LearnedResource, not_audited_warning, sandbox_policy};
pub use stand_ins::{Reason, StandIn};
