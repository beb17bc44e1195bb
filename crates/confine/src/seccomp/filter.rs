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

impl Arg {
    /// Conditions of which one is true unless the argument, as a socket's type, is `kind`.
    pub fn other_socket_types(index: u8, kind: c_int) -> impl Iterator<Item = Self> {
        let bits = (0..SOCK_TYPE_MASK.count_ones()).map(|position| 1 << position);
        bits.map(move |bit| Self::Masked(index, bit, !kind & bit))
    }

    /// Evaluates the condition as the compiled filter does.
    pub fn is_met(self, arguments: &[u64; 6]) -> bool {
        let masked = |index: u8, mask: c_int| arguments[usize::from(index)] & widen(mask);
        match self {
            Self::Is(index, value) => masked(index, !0) == widen(value),
            Self::Not(index, value) => masked(index, !0) != widen(value),
            Self::Has(index, bits) => masked(index, bits) == widen(bits),
            Self::Masked(index, mask, value) => masked(index, mask) == widen(value),
        }
    }
}

fn widen(value: c_int) -> u64 {
    u64::from(value.cast_unsigned())
}

/// System calls by number, each with a list of cases. A call matches if all the conditions of any
/// one case are true.
pub type Calls = BTreeMap<c_long, Vec<Vec<Arg>>>;

/// Installs, on every thread, a filter that takes the action `on_match` for `calls`.
pub fn apply(calls: Calls, on_match: SeccompAction, otherwise: SeccompAction) -> Result<()> {
    install(&compile(calls, on_match, otherwise)?)
}

/// Installs `program` on every thread.
pub fn install(program: &[sock_filter]) -> Result<()> {
    seccompiler::apply_filter_all_threads(program)
        .map_err(io::Error::other)
        .context("install a seccomp filter (the container's profile must allow `seccomp`)")
}

/// Joins `programs` into one, in which the first that does not allow a call decides on it.
///
/// The kernel runs every filter for a call whose arguments any of them examines, and on some
/// processors it clears the branch history after each. One filter is therefore faster than several.
pub fn chain(programs: impl IntoIterator<Item = BpfProgram>) -> BpfProgram {
    let mut joined = Vec::new();
    for mut program in programs {
        for (distance_to_next, instruction) in (0..).zip(program.iter_mut().rev()) {
            if *instruction == ALLOW {
                *instruction = sock_filter { code: JUMP, jt: 0, jf: 0, k: distance_to_next };
            }
        }
        joined.extend(program);
    }
    joined.push(ALLOW);
    joined
}

pub fn compile(
    calls: Calls,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<BpfProgram> {
    let program = try_compile(calls, on_match, otherwise);
    program.map_err(io::Error::other).context("build a seccomp filter")
}

fn try_compile(
    calls: Calls,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    let condition = |arg: &Arg| {
        let (index, operator, value) = match *arg {
            Arg::Is(index, value) => (index, SeccompCmpOp::Eq, value),
            Arg::Not(index, value) => (index, SeccompCmpOp::Ne, value),
            Arg::Has(index, bits) => (index, SeccompCmpOp::MaskedEq(widen(bits)), bits),
            Arg::Masked(index, mask, value) => (index, SeccompCmpOp::MaskedEq(widen(mask)), value),
        };
        SeccompCondition::new(index, SeccompCmpArgLen::Dword, operator, widen(value))
    };
    let (always, conditional): (Calls, Calls) =
        calls.into_iter().partition(|(_, cases)| cases.iter().any(Vec::is_empty));
    let mut rules = BTreeMap::new();
    for (call, cases) in conditional {
        let cases = cases.iter().map(|conditions| {
            SeccompRule::new(
                conditions.iter().map(condition).collect::<std::result::Result<_, _>>()?,
            )
        });
        rules.insert(call, cases.collect::<std::result::Result<_, _>>()?);
    }
    let mut program = Vec::from(enosys_from(FIRST_X32_CALL));
    let number = |call| u32::try_from(call).expect("the number of a system call has 32 bits");
    let always = Vec::from_iter(always.into_keys().map(number));
    for calls in always.chunks(MAX_JUMP) {
        program.extend(return_for_each(calls, on_match.clone().into()));
    }
    let filter =
        SeccompFilter::new(rules, otherwise, on_match, std::env::consts::ARCH.try_into()?)?;
    program.extend(BpfProgram::try_from(filter)?);
    Ok(program)
}

// The positions of two fields in `struct seccomp_data`.
const NUMBER_OFFSET: u32 = 0;
const ARCH_OFFSET: u32 = 4;
const LOAD_WORD: u16 = 0x20;
const JUMP: u16 = 0x05;
const JUMP_IF_EQUAL: u16 = 0x15;
const JUMP_IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;
const ALLOW: sock_filter = sock_filter { code: RETURN, jt: 0, jf: 0, k: libc::SECCOMP_RET_ALLOW };
/// The most calls for [`return_for_each`], because a conditional jump has a distance of one byte.
const MAX_JUMP: usize = 250;
pub const AUDIT_ARCH: u32 = if cfg!(target_arch = "x86_64") { 0xc000_003e } else { 0xc000_00b7 };
/// The lowest number of an x32 system call. seccompiler kills a process that uses the calls of
/// another architecture, but x32 calls report the architecture x86-64.
const FIRST_X32_CALL: u32 = 0x4000_0000;

/// The first instructions of a filter, which fail every call numbered `first` or higher with
/// `ENOSYS`.
fn enosys_from(first: u32) -> [sock_filter; 3] {
    let enosys = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
    [
        sock_filter { code: LOAD_WORD, jt: 0, jf: 0, k: NUMBER_OFFSET },
        sock_filter { code: JUMP_IF_AT_LEAST, jt: 0, jf: 1, k: first },
        sock_filter { code: RETURN, jt: 0, jf: 0, k: enosys },
    ]
}

/// Instructions that return `action` for each of this architecture's `calls`, and otherwise go on.
///
/// They take one instruction for a call where seccompiler takes five, and the time in which the
/// kernel installs a filter grows with its length.
fn return_for_each(calls: &[u32], action: u32) -> Vec<sock_filter> {
    let instruction = |code, jt, jf, k| sock_filter { code, jt, jf, k };
    let count = u8::try_from(calls.len()).expect("there are at most MAX_JUMP calls");
    let mut program = vec![
        instruction(LOAD_WORD, 0, 0, ARCH_OFFSET),
        instruction(JUMP_IF_EQUAL, 0, count + 3, AUDIT_ARCH),
        instruction(LOAD_WORD, 0, 0, NUMBER_OFFSET),
    ];
    let tests = calls.iter().zip((1..=count).rev());
    program.extend(tests.map(|(call, distance)| instruction(JUMP_IF_EQUAL, distance, 0, *call)));
    program.extend([instruction(JUMP, 0, 0, 1), instruction(RETURN, 0, 0, action)]);
    program
}

/// A program that fails every call with a higher number than `newest` with `ENOSYS`.
pub fn enosys_above(newest: u32) -> BpfProgram {
    enosys_from(newest.saturating_add(1)).into_iter().chain([ALLOW]).collect()
}

/// Makes every system call with a higher number than `newest` fail with `ENOSYS`, on every thread.
///
/// This installs a filter of its own, which [`super::Denylist::hiding_calls_above`] avoids.
pub fn hide_calls_above(newest: u32) -> Result<()> {
    install(&enosys_above(newest))
}
