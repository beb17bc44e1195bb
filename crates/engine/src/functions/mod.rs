//! Identifies the functions on a guest's stack, in order to enforce function rules and to name the
//! calling function in an audit event.

mod caller_cache;
mod naming;
mod table;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
pub(crate) use table::FunctionTable;
use wasmlsm_policy::{Policy, printable, suggest};
use wasmtime::{FrameInfo, WasmBacktrace};

const MAX_SUGGESTIONS: usize = 5;

/// The locations, within one module or component, of the functions that a policy has rules for.
#[derive(Debug, Default)]
pub struct Functions {
    /// For each function in the policy, in the policy's order, the byte ranges of all function
    /// bodies with that name.
    rule_bodies: Vec<Vec<Range<usize>>>,
    table: FunctionTable,
    /// Maps the offset of a call site to the name of the function that contains it, or to `None` if
    /// that is a library function.
    callers: Mutex<HashMap<usize, Option<Arc<str>>>>,
    pub(crate) caller_cache: caller_cache::CallerCache,
}

impl Functions {
    /// Looks up each function of `policy` in `table`, and fails if one is missing.
    pub(crate) fn new(table: FunctionTable, policy: &Policy) -> Result<Self> {
        let mut rule_bodies: Vec<Vec<_>> = vec![Vec::new(); policy.functions.len()];
        let indices: HashMap<_, _> =
            policy.functions.keys().map(String::as_str).zip(0_usize..).collect();
        for (body, symbol) in table.0.iter().filter(|_| !indices.is_empty()) {
            let name = naming::demangle(symbol);
            for index in [symbol, &name, naming::without_parameters(&name)]
                .iter()
                .filter_map(|spelling| indices.get(spelling))
            {
                rule_bodies[*index].push(body.clone());
            }
        }
        if let Some((name, _)) =
            policy.functions.keys().zip(&rule_bodies).find(|(_, bodies)| bodies.is_empty())
        {
            bail!(
                "it has no function `{}`, which the policy has rules for; {}",
                printable(name),
                printable(&missing_function_help(name, &table))
            );
        }
        Ok(Self { rule_bodies, table, ..Self::default() })
    }

    /// Whether the function at `index` in the policy is anywhere on `stack`.
    pub(crate) fn is_on_stack(&self, index: usize, stack: &WasmBacktrace) -> bool {
        let bodies = self.rule_bodies.get(index).map_or(&[][..], |bodies| bodies);
        let mut offsets = stack.frames().iter().filter_map(FrameInfo::module_offset);
        offsets.any(|offset| bodies.iter().any(|body| body.contains(&offset)))
    }

    /// Returns the innermost function on `stack` that belongs to the program and not to a library.
    pub(crate) fn caller(&self, stack: &WasmBacktrace) -> Option<Arc<str>> {
        let mut callers = self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        stack.frames().iter().find_map(|frame| {
            let offset = frame.module_offset()?;
            callers
                .entry(offset)
                .or_insert_with(|| self.program_function_name(frame, offset))
                .clone()
        })
    }

    /// Returns the demangled name of the function in `frame`, unless it is a library function.
    fn program_function_name(&self, frame: &FrameInfo, offset: usize) -> Option<Arc<str>> {
        let exported = || {
            self.table.0.iter().find(|(body, _)| body.contains(&offset)).map(|(_, name)| &**name)
        };
        let name = naming::demangle(frame.func_name().or_else(exported)?);
        (!naming::is_library(frame.module().name(), &name)).then(|| name.into())
    }
}

/// Suggests functions that the user may have meant by `wanted`, or explains why a name can be
/// missing.
fn missing_function_help(wanted: &str, table: &FunctionTable) -> String {
    let mut names: Vec<_> = table.0.iter().map(|(_, symbol)| naming::demangle(symbol)).collect();
    names.sort();
    names.dedup();
    let containing =
        names.iter().filter(|name| name.to_lowercase().contains(&wanted.to_lowercase()));
    let containing: Vec<_> =
        containing.take(MAX_SUGGESTIONS).map(|name| format!("`{name}`")).collect();
    if !containing.is_empty() {
        return format!("did you mean {}?", containing.join(" or "));
    }
    Some(suggest(wanted, names.iter().map(String::as_str)))
        .filter(|help| help.ends_with('?') || (1..=2 * MAX_SUGGESTIONS).contains(&names.len()))
        .unwrap_or(
            "build it with its name section, and keep that function from being inlined".into(),
        )
}
