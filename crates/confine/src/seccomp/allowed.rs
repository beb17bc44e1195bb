//! The system call allowlists of the processes that handle hostile Wasm: the compiler and the
//! guest.
//!
//! Every other call fails with `ENOSYS`. That errno makes glibc fall back from `clone3` to `clone`,
//! whose flags a filter can inspect.

use libc::*;
use seccompiler::SeccompAction;

use super::filter::{Arg, Calls, SOCK_TYPE_MASK, apply};
use crate::Result;
use crate::bpf::TAINT_COMMAND;

/// The calls for memory, threads, signals, clocks and descriptors that are already open.
const BASIC_CALLS: &[&[c_long]] = &[
    &[SYS_read, SYS_write, SYS_writev, SYS_close, SYS_exit, SYS_exit_group],
    &[SYS_brk, SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_membarrier],
    &[SYS_futex, SYS_set_robust_list, SYS_rseq, SYS_sched_yield, SYS_sched_getaffinity],
    &[SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sigaltstack],
    &[SYS_getpid, SYS_gettid, SYS_getrandom, SYS_clock_gettime, SYS_clock_nanosleep],
];

/// The calls behind WASI's file API. None of them changes a mode, an owner or an extended
/// attribute, or creates a special file.
const FILE_CALLS: &[&[c_long]] = &[
    &[SYS_openat, SYS_openat2, SYS_getdents64, SYS_lseek, SYS_ftruncate, SYS_fsync, SYS_fdatasync],
    &[SYS_readv, SYS_pread64, SYS_pwrite64, SYS_preadv, SYS_pwritev, SYS_pwritev2, FADVISE],
    &[SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_readlinkat, SYS_faccessat2],
    &[SYS_mkdirat, SYS_unlinkat, SYS_renameat2, SYS_linkat, SYS_symlinkat, SYS_utimensat, RENAMEAT],
    #[cfg(target_arch = "x86_64")]
    &[SYS_open, SYS_readlink],
];

/// The calls behind the event loop and WASI's sockets. The policy's denylist, which
/// [`super::install`] installs, limits the kinds of socket.
const EVENT_LOOP_CALLS: &[&[c_long]] = &[
    &[SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_pwait, SYS_eventfd2, SYS_ppoll],
    &[SYS_bind, SYS_connect, SYS_listen, SYS_accept4, SYS_shutdown],
    &[SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt],
    &[SYS_sendto, SYS_recvfrom, SYS_sendmsg, SYS_recvmsg],
    &[SYS_clock_getres, SYS_restart_syscall, SYS_memfd_create, SYS_landlock_restrict_self],
    #[cfg(target_arch = "x86_64")]
    &[SYS_epoll_wait, SYS_poll],
];

/// The request with which Wasmtime finds the pages that an instance has written.
const PAGEMAP_SCAN: Ioctl = 0xc060_6610;

// The `libc` crate does not define these two numbers for arm64.
const FADVISE: c_long = if cfg!(target_arch = "x86_64") { 221 } else { 223 };
const RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };

/// The calls in [`BASIC_CALLS`] and in `lists`, and `clone` for threads only.
fn basic_calls_and(lists: &[&[&[c_long]]]) -> Calls {
    let always = lists.iter().chain([&BASIC_CALLS]).flat_map(|list| list.concat());
    let mut calls: Calls = always.map(|call| (call, vec![vec![]])).collect();
    // The kernel does not let a new thread have a new user or pid namespace, and the other
    // namespaces need CAP_SYS_ADMIN.
    calls.insert(SYS_clone, vec![vec![Arg::Has(0, CLONE_THREAD)]]);
    calls
}

fn one_of(argument: u8, values: &[c_int]) -> Vec<Vec<Arg>> {
    values.iter().map(|value| vec![Arg::Is(argument, *value)]).collect()
}

fn allow_only(calls: Calls) -> Result<()> {
    apply(calls, SeccompAction::Allow, SeccompAction::Errno(ENOSYS.cast_unsigned()))
}

/// Limits this process to the calls that the compiler needs.
pub(crate) fn allow_only_compiler() -> Result<()> {
    let mut calls = basic_calls_and(&[]);
    calls.insert(SYS_prctl, one_of(0, &[PR_SET_PDEATHSIG]));
    allow_only(calls)
}

/// Limits every thread of a Wasm guest's process to the calls that the engine needs.
///
/// Call this last, because setting the process up needs calls that are not on the list.
pub fn allow_only_engine() -> Result<()> {
    allow_only(engine_calls())
}

pub(super) fn engine_calls() -> Calls {
    let mut calls = basic_calls_and(&[FILE_CALLS, EVENT_LOOP_CALLS]);
    calls.insert(SYS_prctl, one_of(0, &[PR_SET_NAME]));
    // `abort` sends a signal to its own process.
    calls.insert(SYS_tgkill, one_of(0, &[rustix::process::getpid().as_raw_pid()]));
    let commands =
        [F_GETFD, F_SETFD, F_GETFL, F_SETFL, F_DUPFD_CLOEXEC, F_ADD_SEALS, TAINT_COMMAND];
    calls.insert(SYS_fcntl, one_of(1, &commands));
    let requests = [FIONBIO, FIONREAD, TCGETS, TCGETS2, TIOCGWINSZ, PAGEMAP_SCAN];
    let requests = requests.map(|request| u32::try_from(request).unwrap_or_default().cast_signed());
    calls.insert(SYS_ioctl, one_of(1, &requests));

    let stream = Arg::Masked(1, SOCK_TYPE_MASK, SOCK_STREAM);
    calls.insert(SYS_socketpair, vec![vec![Arg::Is(0, AF_UNIX), stream]]);
    let mut sockets = Vec::new();
    for (kind, named_protocol) in [(SOCK_STREAM, IPPROTO_TCP), (SOCK_DGRAM, IPPROTO_UDP)] {
        for (family, protocol) in
            [(AF_INET, 0), (AF_INET, named_protocol), (AF_INET6, 0), (AF_INET6, named_protocol)]
        {
            sockets.push(vec![
                Arg::Is(0, family),
                Arg::Masked(1, SOCK_TYPE_MASK, kind),
                Arg::Is(2, protocol),
            ]);
        }
    }
    calls.insert(SYS_socket, sockets);
    calls
}
