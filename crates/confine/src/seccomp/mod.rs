//! The system call filter that goes on top of the spec's: it closes the ways round the other layers.

mod allowed;
mod filter;

use std::collections::BTreeMap;

pub(crate) use allowed::allow_only_computing;
pub use allowed::allow_only_engine;
pub use filter::hide_calls_above;
use filter::{Arg, Calls, apply};
use libc::{c_int, c_long};
use seccompiler::SeccompAction;
use wasmlsm_policy::rule::{Action, Protocol};
use wasmlsm_policy::{NetAccess, Plan, Workload};

use crate::Result;

const SYS_OPEN_TREE_ATTR: c_long = 467;
const RWF_NOAPPEND: c_int = 0x20;
const SOCK_TYPE_MASK: c_int = 0xf;

/// Calls to refuse, by errno.
#[derive(Default)]
struct Denials(BTreeMap<c_int, Calls>);

/// Filters every thread of this process, and all that it starts.
///
/// `guard_truncation` is [`Confinement::guard_truncation`](crate::files::Confinement).
pub fn install(plan: &Plan, guard_truncation: bool) -> Result<()> {
    let mut denials = Denials::default();
    denials.keep_mounts_in_place();
    denials.keep_to_the_network_rules(plan);
    if !plan.has_landlock() {
        denials.hide(&[
            libc::SYS_mount,
            libc::SYS_umount2,
            libc::SYS_move_mount,
            libc::SYS_pivot_root,
        ]);
    }
    if guard_truncation {
        denials.truncate_only_what_is_open_for_writing();
    }
    if plan.policy().has_append_only() {
        denials.keep_appending();
    }
    if plan.is_registered() {
        // The BPF LSM knows a task by its cgroup, and a file exception by its mount.
        denials.no_new_namespace(libc::CLONE_NEWNS);
    }
    if plan.policy().capabilities.is_some() {
        denials.no_new_namespace(libc::CLONE_NEWUSER);
    }
    let refuse = |errno: c_int| SeccompAction::Errno(errno.cast_unsigned());
    denials
        .0
        .into_iter()
        .try_for_each(|(errno, calls)| apply(calls, refuse(errno), SeccompAction::Allow))
}

impl Denials {
    fn deny(&mut self, errno: c_int, call: c_long, when: &[Arg]) {
        self.0.entry(errno).or_default().entry(call).or_default().push(when.into());
    }

    /// Programs fall back from a call that seems absent to one whose arguments a filter can see.
    fn hide(&mut self, calls: &[c_long]) {
        for call in calls {
            self.deny(libc::ENOSYS, *call, &[]);
        }
    }

    /// Landlock stops mounting, but not making a mount writable or looking beneath one.
    fn keep_mounts_in_place(&mut self) {
        self.hide(&[libc::SYS_mount_setattr, libc::SYS_open_tree, SYS_OPEN_TREE_ATTR]);
        self.hide(&[libc::SYS_fsopen, libc::SYS_fsmount, libc::SYS_fspick]);
        self.hide(&[libc::SYS_open_by_handle_at]);
        // What io_uring does, no filter sees.
        self.hide(&[
            libc::SYS_io_uring_setup,
            libc::SYS_io_uring_enter,
            libc::SYS_io_uring_register,
        ]);
    }

    fn keep_to_the_network_rules(&mut self, plan: &Plan) {
        if plan.every_socket() {
            return;
        }
        let network = NetAccess::of(plan.policy());
        let is_wasm = plan.workload() == Workload::Wasm;
        let mut deny = |call, when: &[Arg]| self.deny(libc::EACCES, call, when);

        deny(libc::SYS_socketpair, &[Arg::Not(0, libc::AF_UNIX)]);
        // Tokio makes a stream pair, which can reach nothing else. A datagram pair could.
        for other in (0..=SOCK_TYPE_MASK).filter(|other| is_wasm && *other != libc::SOCK_STREAM) {
            deny(libc::SYS_socketpair, &[Arg::Masked(1, SOCK_TYPE_MASK, other)]);
        }
        let mut families = if is_wasm { vec![] } else { vec![libc::AF_UNIX] };
        if !is_wasm && plan.policy().every_socket {
            families.push(libc::AF_NETLINK);
        }
        let types = [(Protocol::Tcp, libc::SOCK_STREAM), (Protocol::Udp, libc::SOCK_DGRAM)];
        let types = Vec::from_iter(types.iter().filter(|(own, _)| network.uses(*own)).map(|t| t.1));
        for family in [libc::AF_INET, libc::AF_INET6].into_iter().filter(|_| !types.is_empty()) {
            families.push(family);
            for other in (0..=SOCK_TYPE_MASK).filter(|other| !types.contains(other)) {
                deny(
                    libc::SYS_socket,
                    &[Arg::Is(0, family), Arg::Masked(1, SOCK_TYPE_MASK, other)],
                );
            }
            // MPTCP, SCTP and ping sockets have these types too, and no layer judges them.
            let [default, tcp, udp] =
                [0, libc::IPPROTO_TCP, libc::IPPROTO_UDP].map(|p| Arg::Not(2, p));
            deny(libc::SYS_socket, &[Arg::Is(0, family), default, tcp, udp]);
        }
        deny(libc::SYS_socket, &Vec::from_iter(families.iter().map(|f| Arg::Not(0, *f))));

        // A routing header sends a packet elsewhere than the address that was judged.
        deny(libc::SYS_setsockopt, &[Arg::Is(1, libc::IPPROTO_IPV6), Arg::Is(2, libc::IPV6_RTHDR)]);
        // An accepted socket can be disconnected and then connected elsewhere.
        let connects = Protocol::ALL.iter().any(|own| network.ever_allows(Action::Connect, *own));
        if is_wasm && !connects {
            deny(libc::SYS_connect, &[]);
        }
        // Landlock misses a connection made by Fast Open, and a listener that was never bound.
        if is_wasm || !plan.is_registered() {
            for (call, flags) in
                [(libc::SYS_sendto, 3), (libc::SYS_sendmsg, 2), (libc::SYS_sendmmsg, 3)]
            {
                deny(call, &[Arg::Has(flags, libc::MSG_FASTOPEN)]);
            }
            let has_tcp = is_wasm || network.uses(Protocol::Tcp);
            if has_tcp && !network.ever_allows(Action::Bind, Protocol::Tcp) {
                deny(libc::SYS_listen, &[]);
            }
        }
    }

    /// Before ABI 3, Landlock judges opening for writing but not truncating.
    fn truncate_only_what_is_open_for_writing(&mut self) {
        self.hide(&[libc::SYS_openat2]);
        self.deny(libc::EACCES, libc::SYS_truncate, &[]);
        let opens = [
            (libc::SYS_openat, 2),
            #[cfg(target_arch = "x86_64")]
            (libc::SYS_open, 1),
        ];
        // Mode 3 opens for neither reading nor writing.
        for (call, flags) in opens {
            for mode in [libc::O_RDONLY, libc::O_ACCMODE] {
                let truncates =
                    Arg::Masked(flags, libc::O_TRUNC | libc::O_ACCMODE, libc::O_TRUNC | mode);
                self.deny(libc::EACCES, call, &[truncates]);
            }
        }
    }

    /// No LSM hook is told that a write overrides `O_APPEND`, or that `fallocate` punches a hole.
    fn keep_appending(&mut self) {
        self.hide(&[libc::SYS_io_setup]);
        self.deny(libc::EOPNOTSUPP, libc::SYS_pwritev2, &[Arg::Has(5, RWF_NOAPPEND)]);
        let changes_data = [Arg::Not(1, 0), Arg::Not(1, libc::FALLOC_FL_KEEP_SIZE)];
        self.deny(libc::EOPNOTSUPP, libc::SYS_fallocate, &changes_data);
    }

    fn no_new_namespace(&mut self, kind: c_int) {
        // `clone3` can also start a child in another cgroup.
        self.hide(&[libc::SYS_clone3]);
        for (call, flags) in [(libc::SYS_clone, 0), (libc::SYS_unshare, 0), (libc::SYS_setns, 1)] {
            self.deny(libc::EPERM, call, &[Arg::Has(flags, kind)]);
        }
        self.deny(libc::EPERM, libc::SYS_setns, &[Arg::Is(1, 0)]);
    }
}
