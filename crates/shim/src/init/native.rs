//! Starts a native program, in the state that it would have under runc.

use std::convert::Infallible;
use std::ffi::CString;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use oci_spec::runtime::Process;
use wasmlsm_confine::files::Program;
use wasmlsm_guest::{Confined, Invocation, descriptors};

const MAX_PASSWD_SIZE: u64 = 1 << 20;

/// Returns the home directory of the spec's user according to the container's `/etc/passwd`.
pub fn home_directory(process: &Process) -> String {
    let mut passwd = String::new();
    // The image could have a FIFO or a terminal at this path.
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().read(true).custom_flags(flags).open("/etc/passwd");
    let _ = file.and_then(|file| file.take(MAX_PASSWD_SIZE).read_to_string(&mut passwd));
    find_home(&passwd, process.user().uid()).into()
}

fn find_home(passwd: &str, uid: u32) -> &str {
    let uid = uid.to_string();
    let mut entries = passwd.lines().map(|line| line.split(':').collect::<Vec<_>>());
    entries.find(|fields| fields.len() > 5 && fields[2] == uid).map_or("/", |fields| fields[5])
}

/// Replaces this process with `program`, which inherits only stdin, stdout and stderr.
pub fn execute(program: &Confined<Program>, invocation: &Invocation) -> Result<Infallible> {
    let program = program.workload();
    descriptors::close_on_exec()?;
    // `std::process::Command` is not used, because it sorts the variables and runc keeps their order.
    let c_strings = |texts: &[String]| {
        texts.iter().map(|text| CString::new(&**text)).collect::<Result<Vec<_>, _>>()
    };
    let (arguments, variables) =
        (c_strings(&invocation.arguments)?, c_strings(&invocation.variables)?);
    // SAFETY: this installs no handler. It restores the default action, because Rust's runtime
    // ignores SIGPIPE and the program would inherit that.
    unsafe { signal::signal(Signal::SIGPIPE, SigHandler::SigDfl) }?;
    SigSet::empty().thread_set_mask()?;
    let path = CString::new(program.path().as_os_str().as_bytes())?;
    let Err(errno) = nix::unistd::execve(&path, &arguments, &variables);
    let error = std::io::Error::from(errno);
    Err(error).with_context(|| format!("cannot execute {}", program.path().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_is_that_of_the_uid_or_else_the_root_directory() {
        let passwd = "broken:x:7\napp:x:1000:7::/home/app:/bin/sh\nweb:x:7:7::/var/www:/bin/sh\n";
        assert_eq!(
            [7, 1000, 100].map(|uid| find_home(passwd, uid)),
            ["/var/www", "/home/app", "/"]
        );
    }
}
