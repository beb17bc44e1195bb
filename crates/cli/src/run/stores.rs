//! The key-value stores of `--runtime-config-file`.
//!
//! The file has passwords, so it is read only after the guest's process has been forked.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use wasmlsm_guest::dns;
use wasmlsm_guest::stores::{self, RuntimeConfig};
use wasmlsm_policy::{FileAccess, Policy, Rights};
use wasmlsm_spin::Application;

fn describe(file: &Path) -> String {
    format!("`--runtime-config-file {}`", file.display())
}

/// Fails if the kernel would let the guest read or change `file`. An `fs-deny` rule does not help,
/// because only the gate enforces it here.
pub fn check_out_of_reach(file: &Path, access: &FileAccess) -> Result<()> {
    file.metadata().with_context(|| describe(file))?;
    // A pipe has no path, and so no rule covers it.
    let granted = file.canonicalize().map_or(Rights::empty(), |path| access.granted(&path));
    ensure!(
        !granted.intersects(Rights::READ | Rights::CHANGE),
        "{}: a file rule lets the guest reach it; move it elsewhere, or narrow that rule",
        describe(file)
    );
    Ok(())
}

/// Reads `file`, tells the guest at the other end of `socket` which stores there are, and starts
/// the threads that serve them. The guest has inherited `socket` too, so after an error it waits
/// silently until this process exits.
pub fn serve(
    file: &Path,
    application: Option<&Application>,
    socket: OwnedFd,
    policy: &Policy,
    ca_certificates: &str,
) -> Result<()> {
    let bytes = RuntimeConfig::read(file).with_context(|| describe(file))?;
    let config = stores::parse(&bytes, application).with_context(|| describe(file))?;
    config.announce(&socket)?;
    if config.has_servers() {
        let (queries, lookups) = dns::socket_pair()?;
        dns::serve(queries, stores::lookup_rules(), |name| Ok(dns::addresses_of(name)))?;
        let server = stores::server(config, policy, ca_certificates);
        std::thread::Builder::new().spawn(move || {
            if let Err(error) = stores::serve(server, socket, lookups) {
                anstream::eprintln!("wasmlsm: cannot serve the stores: {error:#}");
            }
        })?;
    }
    Ok(())
}
