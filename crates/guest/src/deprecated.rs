//! The earlier names of renamed items. Nothing in this workspace uses them.

#![allow(deprecated)]

use std::convert::Infallible;
use std::os::fd::OwnedFd;

use anyhow::Result;
use wasmlsm_audit::Outlet;
use wasmlsm_confine::files::Confinement;
use wasmlsm_policy::Plan;

use crate::{Guest, GuestFds, Invocation, NetworkConfig};

/// The earlier name of [`NetworkConfig`].
#[deprecated(note = "renamed to `NetworkConfig`")]
pub type Provisions = NetworkConfig;

/// The descriptors for [`Guest::map`].
#[deprecated(note = "use `GuestFds` with `Sandbox::confine_guest`")]
pub struct Lines {
    /// The directory of the guest's cache entry.
    pub entry: OwnedFd,
    /// Where the gate sends its audit events.
    pub outlet: Outlet,
    /// The socket for host name lookups.
    pub resolver: Option<OwnedFd>,
    /// The Landlock ruleset that the guest enters when it is tainted.
    pub taint_ruleset: Option<OwnedFd>,
}

impl Guest {
    /// Maps a guest's code without confining the process.
    ///
    /// # Safety
    ///
    /// `lines.entry` must be an entry of the code cache that no guest can write to.
    #[deprecated(note = "use `Sandbox::confine_guest`, which also confines the process")]
    pub unsafe fn map(
        plan: &Plan,
        confinement: &Confinement,
        network: NetworkConfig,
        Lines { entry, outlet, resolver, taint_ruleset }: Lines,
        invocation: &Invocation,
    ) -> Result<Self> {
        let fds = GuestFds {
            code_directory: entry,
            events: outlet,
            resolver,
            review: None,
            stores: None,
        };
        // SAFETY: the caller guarantees the same of `entry`.
        unsafe { Self::load(plan, confinement, network, fds, taint_ruleset, invocation) }
    }

    /// Runs a guest from [`Guest::map`]. The caller must have confined the process by itself.
    #[deprecated(note = "use `Confined::run`, which exists only for a confined process")]
    pub fn close_all_else_and_run(self, invocation: &Invocation) -> Result<Infallible> {
        self.instantiate_and_run(invocation)
    }
}

/// The earlier name of [`crate::dns`].
#[deprecated(note = "renamed to `dns`")]
pub mod names {
    pub use crate::dns::{addresses_of, serve, socket_pair as line};
}

pub mod signals {
    /// The earlier name of [`crate::signals::exit_on_fatal_signals`].
    #[deprecated(note = "renamed to `exit_on_fatal_signals`")]
    pub fn exit_on_any() -> anyhow::Result<()> {
        crate::signals::exit_on_fatal_signals()
    }
}

pub mod compiler {
    use std::os::fd::OwnedFd;
    use std::process::Child;

    use crate::compiler::{CompilerKilled, MAX_MODULE_SIZE, run};

    /// The earlier name of [`MAX_MODULE_SIZE`].
    #[deprecated(note = "renamed to `MAX_MODULE_SIZE`")]
    pub const LARGEST_MODULE: u64 = MAX_MODULE_SIZE;

    /// The earlier name of the type [`CompilerKilled`].
    #[deprecated(note = "renamed to `CompilerKilled`")]
    pub type Starved = CompilerKilled;

    /// The earlier name of the value [`CompilerKilled`].
    #[deprecated(note = "renamed to `CompilerKilled`")]
    #[allow(non_upper_case_globals)]
    pub const Starved: CompilerKilled = CompilerKilled;

    /// The earlier name of [`run`].
    #[deprecated(note = "renamed to `run`")]
    pub fn drive(
        child: (Child, OwnedFd),
        module: &[u8],
        on_progress: impl Fn() + Send,
        wait: impl FnOnce(&mut Child) -> i32,
    ) -> anyhow::Result<Vec<u8>> {
        run(child, module, on_progress, wait)
    }
}
