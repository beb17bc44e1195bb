//! The same specs under runc and under wasmlsm. `docs/runc.md` lists each difference that is left.
//!
//! Docker's and the CRI's specs are compared in the suites that run those.

mod cgroups;
mod clients;
mod mounts;
mod process;
mod spec;
mod user_namespaces;
