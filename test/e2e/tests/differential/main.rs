//! Runs the same OCI specs under runc and under wasmlsm. `docs/runc.md` lists each remaining
//! difference.
//!
//! The `docker` and `kubernetes` suites compare the specs that Docker and the CRI generate.

mod cgroups;
mod clients;
mod mounts;
mod process;
mod spec;
mod user_namespaces;
