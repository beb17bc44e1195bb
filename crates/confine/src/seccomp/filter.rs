//! Compiles lists of system calls into seccomp filters, and installs them.

use std::collections::BTreeMap;
use std::io;

use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::Result;
use crate::error::Context;

/// The bits of the `type` argument of `socket` that are not flags such as `SOCK_CLOEXEC`.
pub const SOCK_TYPE_MASK: c_int = 0xf;

/// A condition on the argument whose index is the first field.
///
/// Only the low 32 bits are compared, because the kernel ignores the rest of an `int`.
#[derive(Clone, Copy)]
pub enum Arg {
    /// The argument equals the value.
    Is(u8, c_int),
    /// The argument differs from the value.
    Not(u8, c_int),
    /// The argument has all of these bits set.
    Has(u8, c_int),
    /// The argument, under the mask in the second field, equals the third field.
    Masked(u8, c_int, c_int),
}

/// System calls by number, each with a list of cases. A call matches if all the conditions of any
/// one case are true.
pub type Calls = BTreeMap<c_long, Vec<Vec<Arg>>>;

/// Installs, on every thread, a filter that takes the action `on_match` for `calls`.
pub fn apply(calls: Calls, on_match: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    let program = compile(calls, on_match, otherwise)
        .map_err(io::Error::other)
        .context("build a seccomp filter")?;
    install(&program)
}

fn install(program: &[sock_filter]) -> Result<()> {
    seccompiler::apply_filter_all_threads(program)
        .map_err(io::Error::other)
        .context("install a seccomp filter (the container's profile must allow `seccomp`)")
}

pub fn compile(
    calls: Calls,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    let widen = |value: c_int| u64::from(value.cast_unsigned());
    let condition = |arg: &Arg| {
        let (index, operator, value) = match *arg {
            Arg::Is(index, value) => (index, SeccompCmpOp::Eq, value),
            Arg::Not(index, value) => (index, SeccompCmpOp::Ne, value),
            Arg::Has(index, bits) => (index, SeccompCmpOp::MaskedEq(widen(bits)), bits),
            Arg::Masked(index, mask, value) => (index, SeccompCmpOp::MaskedEq(widen(mask)), value),
        };
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, widen(value))
    };
    let mut rules = BTreeMap::new();
    for (call, cases) in calls {
        // seccompiler expresses an unconditional match as an empty list of rules.
        let always = cases.iter().any(Vec::is_empty);
        let cases = cases.iter().filter(|_| !always).map(|conditions| {
            SeccompRule::new(
                conditions.iter().map(condition).collect::<std::result::Result<_, _>>()?,
            )
        });
        rules.insert(call, cases.collect::<std::result::Result<_, _>>()?);
    }
    let filter =
        SeccompFilter::new(rules, otherwise, on_match, std::env::consts::ARCH.try_into()?)?;
    Ok(enosys_from(FIRST_X32_CALL).into_iter().chain(BpfProgram::try_from(filter)?).collect())
}

const LOAD_WORD: u16 = 0x20;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
/// The lowest number of an x32 system call. seccompiler kills a process that uses the calls of
/// another architecture, but x32 calls report the architecture x86-64.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The first instructions of a filter, which fail every call numbered `first` or higher with
/// `ENOSYS`.
fn enosys_from(first: u32) -> [sock_filter; 3] {
    let enosys = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
    [
        sock_filter { code: LOAD_WORD, jt: 0, jf: 0, k: 0 },
        sock_filter { code: JUMP_IF_AT_LEAST, jt: 0, jf: 1, k: first },
        sock_filter { code: RETURN, jt: 0, jf: 0, k: enosys },
    ]
}

/// Makes every system call with a higher number than `newest` fail with `ENOSYS`, on every thread.
pub fn hide_calls_above(newest: u32) -> Result<()> {
    let allow = sock_filter { code: RETURN, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    install(&Vec::from_iter(enosys_from(newest.saturating_add(1)).into_iter().chain([allow])))
}
