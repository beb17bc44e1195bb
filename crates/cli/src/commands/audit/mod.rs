//! The subcommands that read audit logs: `wasmlsm audit` (in [`records`]), `trace` and `metrics`.

pub mod metrics;
mod printer;
pub mod records;
pub mod trace;
