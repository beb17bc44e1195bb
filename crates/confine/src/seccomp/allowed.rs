//! The only system calls of the processes that handle hostile Wasm. Any other fails with `ENOSYS`,
//! on which glibc falls back from `clone3` to a call whose flags a filter can see.

use libc::*;
use seccompiler::SeccompAction;

use super::SOCK_TYPE_MASK;
use super::filter::{Arg, Calls, apply};
use crate::Result;
use crate::bpf::TAINT_COMMAND;

/// Memory, threads, clocks, and the descriptors that a process has.
const COMPUTING: &[&[c_long]] = &[
    &[SYS_read, SYS_write, SYS_writev, SYS_close, SYS_exit, SYS_exit_group],
    &[SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_membarrier],
    &[SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity],
    &[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack],
    &[SYS_getpid, SYS_gettid, SYS_getrandom, SYS_clock_gettime, SYS_clock_nanosleep],
];

/// What WASI's files take. It changes no mode, owner or attribute, and makes no special file.
const FILES: &[&[c_long]] = &[
    &[SYS_openat, SYS_openat2, SYS_getdents64, SYS_lseek, SYS_ftruncate, SYS_fsync, SYS_fdatasync],
    &[SYS_readv, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_pwritev2, FADVISE],
    &[SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_readlinkat, SYS_faccessat2],
    &[SYS_mkdirat, SYS_unlinkat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_utimensat, RENAMEAT],
    #[cfg(target_arch = "x86_64")]
    &[SYS_open, SYS_readlink],
];

/// What the event loop and WASI's sockets take. The other filter says which sockets there may be.
const EVENTS: &[&[c_long]] = &[
    &[SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_ppoll],
    &[SYS_bind, SYS_connect, SYS_listen, SYS_accept4, SYS_shutdown],
    &[SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt],
    &[SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg],
    &[SYS_clock_getres, SYS_restart_syscall, SYS_memfd_create, SYS_landlock_restrict_self],
    #[cfg(target_arch = "x86_64")]
    &[SYS_epoll_wait, SYS_poll],
];

// The `libc` crate lacks these two for arm64.
const FADVISE: c_long = if cfg!(target_arch = "x86_64") { 221 } else { 223 };
const RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

fn computing_and(lists: &[&[&[c_long]]]) -> Calls {
    let always = lists.iter().chain([&COMPUTING]).flat_map(|list| list.concat());
    let mut calls: Calls = always.map(|call| (call, vec![vec![]])).collect();
    // The kernel refuses a thread a new user or pid namespace, and the rest need CAP_SYS_ADMIN.
    calls.insert(SYS_clone, vec![vec![Arg::Has(0, CLONE_THREAD)]]);
    calls
}

fn one_of(argument: u8, values: &[c_int]) -> Vec<Vec<Arg>> {
    values.iter().map(|value| vec![Arg::Is(argument, *value)]).collect()
}

fn allow_only(calls: Calls) -> Result<()> {
    apply(calls, SeccompAction::Allow, SeccompAction::Errno(ENOSYS.cast_unsigned()))
}

/// For the compiler.
pub(crate) fn allow_only_computing() -> Result<()> {
    let mut calls = computing_and(&[]);
    calls.insert(SYS_prctl, one_of(0, &[PR_SET_PDEATHSIG]));
    allow_only(calls)
}

/// For every thread of a Wasm guest's process, once that is set up.
pub fn allow_only_engine() -> Result<()> {
    let mut calls = computing_and(&[FILES, EVENTS]);
    calls.insert(SYS_prctl, one_of(0, &[PR_SET_NAME]));
    // For `abort`.
    calls.insert(SYS_tgkill, one_of(0, &[rustix::process::getpid().as_raw_pid()]));
    let commands =
        [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_ADD_SEALS, TAINT_COMMAND];
    calls.insert(SYS_fcntl, one_of(1, &commands));
    let requests = [FIONBIO, FIONREAD, TCGETS, TCGETS2, TIOCGWINSZ];
    let requests = requests.map(|own| u32::try_from(own).unwrap_or_default().cast_signed());
    calls.insert(SYS_ioctl, one_of(1, &requests));

    let stream = Arg::Masked(1, SOCK_TYPE_MASK, SOCK_STREAM);
    calls.insert(SYS_socketpair, vec![vec![Arg::Is(0, AF_UNIX), stream]]);
    let mut sockets = Vec::new();
    for (kind, own) in [(SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, IPPROTO_UDP)] {
        for (family, protocol) in [(AF_INET, 0), (AF_INET, own), (AF_INET6, 0), (AF_INET6, own)] {
            sockets.push(vec![
                Arg::Is(0, family),
                Arg::Masked(1, SOCK_TYPE_MASK, kind),
                Arg::Is(2, protocol),
            ]);
        }
    }
    calls.insert(SYS_socket, sockets);
    allow_only(calls)
}
