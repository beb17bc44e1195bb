//! The subcommands, apart from `wasmlsm run`.
//!
//! A module has the name of its subcommand. Four modules hold a group: [`audit`] also has `trace`
//! and `metrics`, [`install`] also has `uninstall`, [`manual`] has `completions` and `man`, and
//! [`review`] has `reviews`, `diff`, `commit` and `discard`.

pub mod audit;
pub mod bpf;
pub mod cache;
pub mod check;
pub mod convert;
pub mod doctor;
pub mod explain;
pub mod install;
pub mod learn;
pub mod manual;
pub mod pack;
pub mod policy;
pub mod review;
