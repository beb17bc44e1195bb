//! Code that several subcommands share: common flags, input, and output formats.

// This module comes first, so that the modules below can use its macros.
#[macro_use]
pub mod stdout;

pub mod access_summary;
pub mod audit_logs;
pub mod cluster_resources;
pub mod compilation;
pub mod directories;
pub mod errors;
pub mod image_archive;
pub mod node_settings;
pub mod output;
pub mod policy_input;
pub mod review_output;
pub mod rule_kinds;
pub mod runtime_names;
pub mod task_selector;
