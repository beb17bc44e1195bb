//! From lists of calls to a filter in the kernel.

use std::collections::BTreeMap;
use std::io;

use libc::{c_int, c_long};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, sock_filter,
};

use crate::Result;
use crate::error::Doing;

/// A test of the low half of one argument, which is all that the kernel reads of an `int`.
#[derive(Clone, Copy)]
pub enum Arg {
    Is(u8, c_int),
    Not(u8, c_int),
    Has(u8, c_int),
    Masked(u8, c_int, c_int),
}

/// Calls, each with a list of cases in which all tests hold.
pub type Calls = BTreeMap<c_long, Vec<Vec<Arg>>>;

pub fn apply(calls: Calls, listed: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    let program = compile(calls, listed, otherwise)
        .map_err(io::Error::other)
        .doing("build a seccomp filter")?;
    install(&program)
}

fn install(program: &[sock_filter]) -> Result<()> {
    seccompiler::apply_filter_all_threads(program)
        .map_err(io::Error::other)
        .doing("install a seccomp filter (the container's profile must allow `seccomp`)")
}

fn compile(
    calls: Calls,
    listed: SeccompAction,
    otherwise: SeccompAction,
) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    let wide = |value: c_int| u64::from(value.cast_unsigned());
    let condition = |arg: &Arg| {
        let (index, operator, value) = match *arg {
            Arg::Is(index, value) => (index, SeccompCmpOp::Eq, value),
            Arg::Not(index, value) => (index, SeccompCmpOp::Ne, value),
            Arg::Has(index, bits) => (index, SeccompCmpOp::MaskedEq(wide(bits)), bits),
            Arg::Masked(index, mask, value) => (index, SeccompCmpOp::MaskedEq(wide(mask)), value),
        };
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, wide(value))
    };
    let mut rules = BTreeMap::new();
    for (call, cases) in calls {
        // seccompiler writes "always" as no case at all.
        let always = cases.iter().any(Vec::is_empty);
        let cases = cases.iter().filter(|_| !always).map(|tests| {
            SeccompRule::new(tests.iter().map(condition).collect::<std::result::Result<_, _>>()?)
        });
        rules.insert(call, cases.collect::<std::result::Result<_, _>>()?);
    }
    let filter = SeccompFilter::new(rules, otherwise, listed, std::env::consts::ARCH.try_into()?)?;
    Ok(refuse_from(FIRST_X32_CALL).into_iter().chain(BpfProgram::try_from(filter)?).collect())
}

const LOAD_WORD: u16 = 0x20;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
/// seccompiler kills a process that uses another architecture's calls, but x32 calls pass for
/// x86-64 ones with a number from this one up.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The start of a filter that fails the call `first`, and all later ones, with `ENOSYS`.
fn refuse_from(first: u32) -> [sock_filter; 3] {
    let absent = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
    [
        sock_filter { code: LOAD_WORD, jt: 0, jf: 0, k: 0 },
        sock_filter { code: JUMP_IF_AT_LEAST, jt: 0, jf: 1, k: first },
        sock_filter { code: RETURN, jt: 0, jf: 0, k: absent },
    ]
}

/// Has each system call with a higher number than `newest` fail with `ENOSYS`, on every thread.
pub fn hide_calls_above(newest: u32) -> Result<()> {
    let allow = sock_filter { code: RETURN, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
    install(&Vec::from_iter(refuse_from(newest.saturating_add(1)).into_iter().chain([allow])))
}
