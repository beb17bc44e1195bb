//! Answers the seccomp notifications of one process and its children.
//!
//! A call continues only if it is observed for audit mode and the denylist does not deny it.
//! Landlock, the mounts and the BPF programs then check it as they would without a notification.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use libc::{c_int, c_long};
use libseccomp::{ScmpNotifReq, ScmpNotifResp, ScmpNotifRespFlags, ScmpSyscall};
use rustix::event::{PollFd, PollFlags, Timespec};
use wasmlsm_audit::{Event, Layer, Op, SharedState, Verdict};
use wasmlsm_confine::bpf::failed_calls::{CallKind, PathArguments, PathCall};
use wasmlsm_confine::seccomp::Denylist;

use super::caller::Caller;
use super::table::{Action, Signature};
use super::{CallMapper, as_int};

/// The most notifications that are answered before the task's other events get a turn.
const BATCH_SIZE: usize = 64;
const SOCKET_CALLS: [c_long; 5] =
    [libc::SYS_socket, libc::SYS_listen, libc::SYS_sendto, libc::SYS_sendmsg, libc::SYS_sendmmsg];
const UNSEEN_BY_FEXIT: [Action; 4] =
    [Action::SetTimes, Action::SetAttributes, Action::Ioctl, Action::Connect];
/// `SECCOMP_IOCTL_NOTIF_SET_FLAGS` and `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP`.
const SYNCHRONOUS_WAKE_UP: (libc::Ioctl, u64) = (0x4008_2104, 1);

pub struct Listener {
    descriptor: OwnedFd,
    denylist: Denylist,
    observed: Observed,
    observed_calls: Vec<c_long>,
}

/// Which calls a listener observes, besides those that seccomp denies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Observed {
    Nothing,
    /// In audit mode, the calls that need a rule although the fexit programs do not report them.
    UnseenByFexit,
    /// In audit mode, every call that needs a rule. Reading metadata needs none, and is observed
    /// only if the task `has_covers`, beneath which it fails.
    Everything {
        has_covers: bool,
    },
}

impl Observed {
    pub fn calls(self) -> Vec<c_long> {
        let (includes, socket_calls): (&dyn Fn(Action) -> bool, &[c_long]) = match self {
            Self::Nothing => return Vec::new(),
            Self::UnseenByFexit => {
                (&|action| UNSEEN_BY_FEXIT.contains(&action), &[libc::SYS_socket])
            }
            Self::Everything { has_covers } => {
                (&move |action| has_covers || action != Action::Lookup, &SOCKET_CALLS)
            }
        };
        let signatures = Signature::all().filter(|signature| includes(signature.action));
        signatures.map(|signature| signature.number).chain(socket_calls.iter().copied()).collect()
    }
}

impl Listener {
    /// `denylist` and `observed` must be those of the filter that `descriptor` belongs to.
    pub fn new(descriptor: OwnedFd, denylist: Denylist, observed: Observed) -> Self {
        // From Linux 6.6, this lets the task and the shim take turns on one CPU, which is faster.
        let (request, flags) = SYNCHRONOUS_WAKE_UP;
        // SAFETY: this request takes its flags by value, and touches no memory.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), request, flags) };
        Self { descriptor, denylist, observed, observed_calls: observed.calls() }
    }

    /// Answers one batch of notifications, and passes their events to `each`. Returns false once
    /// no process has the filter any more.
    pub fn answer(
        &self,
        mapper: Option<&CallMapper>,
        state: &SharedState,
        mut each: impl FnMut(Event),
    ) -> bool {
        for _ in 0..BATCH_SIZE {
            let mut poll_fds = [PollFd::new(&self.descriptor, PollFlags::IN)];
            let _ = rustix::event::poll(&mut poll_fds, Some(&Timespec::default()));
            let ready = poll_fds[0].revents();
            if !ready.contains(PollFlags::IN) {
                return !ready.contains(PollFlags::HUP);
            }
            // Receiving and responding fail if a signal has ended the call in the meantime.
            let Ok(request) = ScmpNotifReq::receive(self.descriptor.as_raw_fd()) else { continue };
            let (number, arguments) = (i32::from(request.data.syscall).into(), &request.data.args);
            let errno = self.errno(number, arguments);
            let caller = mapper.zip(Caller::of(request.pid));
            let events = caller.map(|(mapper, caller)| match errno {
                Some(_) => mapper.map_denied(&caller, number, arguments, state),
                None => mapper.map_notified(&caller, number, arguments, self.observed, state),
            });
            // If the call is still waiting, the pid has not passed to another process, whose memory
            // the events could otherwise disclose. They are logged first, so that the denial
            // precedes the program's own message about it.
            if libseccomp::notify_id_valid(self.descriptor.as_raw_fd(), request.id).is_ok() {
                events.into_iter().flatten().for_each(&mut each);
            }
            let flags = ScmpNotifRespFlags::empty();
            let response = match errno {
                Some(errno) => ScmpNotifResp::new_error(request.id, -errno, flags),
                None => ScmpNotifResp::new_continue(request.id, flags),
            };
            let _ = response.respond(self.descriptor.as_raw_fd());
        }
        true
    }

    /// The errno with which the call fails, or `None` if it continues.
    fn errno(&self, number: c_long, arguments: &[u64; 6]) -> Option<c_int> {
        let is_unexpected = !self.observed_calls.contains(&number);
        self.denylist.errno(number, arguments).or(is_unexpected.then_some(libc::EPERM))
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

impl CallMapper {
    /// The events for a call that seccomp denies.
    fn map_denied(
        &self,
        caller: &Caller,
        number: c_long,
        arguments: &[u64; 6],
        state: &SharedState,
    ) -> Vec<Event> {
        let explained = match number {
            libc::SYS_socket => self.map_socket(arguments, true).map(|event| vec![event]),
            _ => self.map_address_call(caller, (number, arguments), true, state),
        };
        explained.unwrap_or_else(|| vec![denied_call(number)])
    }

    /// The events for a call that audit mode observes.
    fn map_notified(
        &self,
        caller: &Caller,
        number: c_long,
        arguments: &[u64; 6],
        observed: Observed,
        state: &SharedState,
    ) -> Vec<Event> {
        let (pid, mut events) = (caller.pid_in_container, Vec::new());
        // Landlock does not check the standard streams, which were opened before it was entered.
        let is_on_stdio = number == libc::SYS_ioctl && as_int(arguments[0]) <= libc::STDERR_FILENO;
        if self.wasm_pid == Some(pid) || is_on_stdio {
            return events;
        }
        if number == libc::SYS_socket {
            events.extend(self.map_socket(arguments, false));
        } else if observed != Observed::UnseenByFexit
            && let Some(mapped) = self.map_address_call(caller, (number, arguments), false, state)
        {
            events = mapped;
        } else if let Some(call) = read_path_call(caller, number, arguments) {
            self.map_observed_call(&call, pid, state, |event| events.push(event.made_by(pid)));
        }
        events
    }
}

/// Reads the paths of a call, as `bpf/failed_calls.h` does in the kernel.
fn read_path_call(caller: &Caller, number: c_long, arguments: &[u64; 6]) -> Option<PathCall> {
    let (signature, mut arguments) = (Signature::of(number)?, *arguments.first_chunk()?);
    let read_name = |pointer: u64| match signature.kind() {
        CallKind::SocketAddress => {
            let family = u16::try_from(libc::AF_UNIX).ok()?.to_ne_bytes();
            (caller.read(pointer, family.len())? == family).then_some(())?;
            caller.read_name(pointer + family.len() as u64)
        }
        _ => caller.read_name(pointer),
    };
    let argument = |index: u8| arguments[usize::from(index)];
    let read_path = |path: &PathArguments| {
        let name = path.name.map_or(Some(OsString::new()), |index| read_name(argument(index)))?;
        let directory = path.directory.map_or(libc::AT_FDCWD, |index| as_int(argument(index)));
        Some((caller.path_of(directory)?, name))
    };
    let paths = signature.paths.iter().map(read_path).collect::<Option<_>>()?;
    if signature.kind() == CallKind::OpenHow {
        arguments[2] = caller.read_u64(arguments[2])?;
    }
    Some(PathCall { number, arguments, root: caller.root()?, paths })
}

/// The event for a call that is denied whatever it is used on.
fn denied_call(number: c_long) -> Event {
    let name =
        i32::try_from(number).ok().and_then(|number| ScmpSyscall::from(number).get_name().ok());
    let note = match number {
        libc::SYS_listen => {
            "the task has a `connect tcp` rule and no `bind tcp` rule, so it cannot listen on any socket"
        }
        libc::SYS_sendto | libc::SYS_sendmsg | libc::SYS_sendmmsg => {
            "Landlock cannot check TCP Fast Open, so use `connect`"
        }
        libc::SYS_socketpair | libc::SYS_setsockopt => {
            "only `policy=container` without a `net-deny` allows that"
        }
        libc::SYS_io_setup | libc::SYS_pwritev2 | libc::SYS_fallocate => {
            "it could overwrite a file that a rule makes append-only"
        }
        libc::SYS_clone | libc::SYS_unshare | libc::SYS_setns => {
            "the task's rules could not be enforced in another namespace"
        }
        _ if Signature::of(number).is_some() => {
            "this kernel's Landlock cannot check truncation, so open the file for writing"
        }
        _ => "no rule allows it, because it could bypass the sandbox",
    };
    Event {
        call: Some(name.unwrap_or_else(|| number.to_string())),
        verdict: Some(Verdict::Denied),
        layer: Some(Layer::Seccomp),
        note: Some(note.into()),
        ..Event::of(Op::Syscall)
    }
}
