//! Installs the denylist so that the shim learns of each call that it denies, and, in audit mode,
//! of each call that the policy governs. This uses seccomp's user notification.
//!
//! The kernel holds a notified call until the shim has answered it. If the shim has died, the call
//! fails with `ENOSYS`, so the task neither hangs nor gains anything.

use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use libc::{c_int, c_long, c_ulong};
use seccompiler::{BpfProgram, SeccompAction};

use super::filter::{Arg, Calls, chain, compile};
use super::{Denials, Denylist};
use crate::Result;
use crate::error::syscall_result;

/// A `sendmsg` with this flag is not observed. A process sets it to send the listener to the shim,
/// because nobody could answer that call. The flag has no effect on a unix socket.
pub const UNOBSERVED_SEND: c_int = libc::MSG_DONTROUTE;

/// The C library tries these calls first and falls back to older ones, so denying them is not worth
/// a report.
const CALLS_WITH_FALLBACK: [c_long; 2] = [libc::SYS_clone3, libc::SYS_openat2];

impl Denylist {
    /// The errno with which a notified call must fail, if it is denied. The answer depends only on
    /// registers, which the task cannot change while it waits.
    pub fn errno(&self, call: c_long, arguments: &[u64; 6]) -> Option<c_int> {
        let is_denied = |calls: &Calls| {
            let mut cases = calls.get(&call).into_iter().flatten();
            cases.any(|conditions| conditions.iter().all(|condition| condition.is_met(arguments)))
        };
        self.denials.0.iter().rev().find(|(_, calls)| is_denied(calls)).map(|(errno, _)| *errno)
    }

    /// Like [`Self::install`], but the denied calls and the `observed` calls are sent to the
    /// listener that this returns. The process must have one thread, and must close the listener
    /// before it runs a workload.
    ///
    /// A process can have only one listener. If it has one already, or the kernel refuses ours for
    /// another reason, the plain denylist is installed and the result is `None`.
    pub fn install_with_listener(&self, observed: &[c_long]) -> Result<Option<OwnedFd>> {
        match install_notifying_filter(self.compile_notifying(observed)?) {
            Ok(listener) => Ok(Some(listener)),
            Err(_) => self.install().map(|()| None),
        }
    }

    pub(super) fn compile_notifying(&self, observed: &[c_long]) -> Result<BpfProgram> {
        let (notified, denials) = split(self.denials.clone(), observed);
        // seccompiler has no action for a notification, so another one is compiled and then replaced.
        let mut notifying = compile(notified, SeccompAction::Trace(0), SeccompAction::Allow)?;
        for instruction in &mut notifying {
            if (instruction.code.into(), instruction.k) == (libc::BPF_RET, libc::SECCOMP_RET_TRACE)
            {
                instruction.k = libc::SECCOMP_RET_USER_NOTIF;
            }
        }
        Ok(chain([Self { denials, ..*self }.compile()?, notifying]))
    }
}

/// Returns the calls to send to the listener, and those that the kernel denies by itself.
fn split(denials: Denials, observed: &[c_long]) -> (Calls, Denials) {
    let mut notified: Calls =
        observed.iter().map(|call| (*call, vec![conditions_to_observe(*call)])).collect();
    let mut silent = Denials::default();
    for (errno, calls) in denials.0 {
        for (call, cases) in calls {
            match CALLS_WITH_FALLBACK.contains(&call) {
                true => cases.iter().for_each(|conditions| silent.deny(errno, call, conditions)),
                false => notified.entry(call).or_default().extend(cases),
            }
        }
    }
    // The kernel refuses a second listener only while the first is open. After the shim's death, a
    // listener of the task's own could let the denied calls through.
    let new_listener = low_bits(libc::SECCOMP_FILTER_FLAG_NEW_LISTENER);
    let sets_filter = Arg::Is(0, libc::SECCOMP_SET_MODE_FILTER.cast_signed());
    silent.deny(libc::EBUSY, libc::SYS_seccomp, &[sets_filter, Arg::Has(1, new_listener)]);
    (notified, silent)
}

/// Leaves out the frequent uses of `call` that no rule governs.
fn conditions_to_observe(call: c_long) -> Vec<Arg> {
    match call {
        libc::SYS_sendto => vec![Arg::Not(5, 0)],
        libc::SYS_sendmsg => vec![Arg::Masked(2, UNOBSERVED_SEND, 0)],
        libc::SYS_ioctl => {
            [libc::FIONBIO, libc::FIONREAD, libc::FIOCLEX, libc::FIONCLEX, libc::FIOASYNC]
                .map(|request| Arg::Not(1, low_bits(request)))
                .into()
        }
        _ => Vec::new(),
    }
}

fn low_bits(value: c_ulong) -> c_int {
    u32::try_from(value).unwrap_or_default().cast_signed()
}

fn install_notifying_filter(mut instructions: BpfProgram) -> std::io::Result<OwnedFd> {
    let program = libc::sock_fprog {
        len: instructions.len().try_into().map_err(std::io::Error::other)?,
        filter: instructions.as_mut_ptr().cast(),
    };
    // With the second flag, a signal does not interrupt a call that the shim is already handling.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: `program` points to `len` instructions, which have the layout of `sock_filter`. The
    // kernel only reads them.
    let listener =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    let listener = RawFd::try_from(syscall_result(listener)?).map_err(std::io::Error::other)?;
    // SAFETY: the kernel has just opened this descriptor, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(listener) })
}
