//! The functions on a guest's stack: those that rules name, and the one that a record names.

mod habits;
mod naming;
pub(crate) mod table;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Result, bail};
use table::Table;
use wasmlsm_policy::{Policy, printable, suggest};
use wasmtime::{FrameInfo, WasmBacktrace};

const SUGGESTED: usize = 5;

/// Where a policy's functions are in one module or component.
#[derive(Debug, Default)]
pub struct Functions {
    /// For each, in the policy's order, the bodies that have its name.
    ruled: Vec<Vec<Range<usize>>>,
    table: Table,
    /// By the place of a call: the function that it is in, unless that is a library's.
    callers: Mutex<HashMap<usize, Option<Arc<str>>>>,
    pub(crate) habits: habits::Habits,
}

impl Functions {
    /// Fails for a function of `policy` that `table` lacks.
    pub(crate) fn new(table: Table, policy: &Policy) -> Result<Self> {
        let mut ruled: Vec<Vec<_>> = vec![Vec::new(); policy.functions.len()];
        let places: HashMap<_, _> =
            policy.functions.keys().map(String::as_str).zip(0_usize..).collect();
        for (body, raw) in table.0.iter().filter(|_| !places.is_empty()) {
            let name = naming::demangled(raw);
            for at in [raw, &name, naming::without_parameters(&name)]
                .iter()
                .filter_map(|own| places.get(own))
            {
                ruled[*at].push(body.clone());
            }
        }
        if let Some((name, _)) =
            policy.functions.keys().zip(&ruled).find(|(_, bodies)| bodies.is_empty())
        {
            bail!(
                "it has no function `{}`, which the policy has rules for; {}",
                printable(name),
                printable(&advice(name, &table))
            );
        }
        Ok(Self { ruled, table, ..Self::default() })
    }

    /// Whether the policy's function at `index` is on `stack`.
    pub(crate) fn is_on(&self, index: usize, stack: &WasmBacktrace) -> bool {
        let bodies = self.ruled.get(index).map_or(&[][..], |own| own);
        let mut places = stack.frames().iter().filter_map(FrameInfo::module_offset);
        places.any(|place| bodies.iter().any(|body| body.contains(&place)))
    }

    /// The innermost function on `stack` that is the program's own.
    pub(crate) fn caller(&self, stack: &WasmBacktrace) -> Option<Arc<str>> {
        let mut callers = self.callers.lock().unwrap_or_else(PoisonError::into_inner);
        stack.frames().iter().find_map(|frame| {
            let place = frame.module_offset()?;
            callers.entry(place).or_insert_with(|| self.own_name(frame, place)).clone()
        })
    }

    fn own_name(&self, frame: &FrameInfo, place: usize) -> Option<Arc<str>> {
        let exported =
            || self.table.0.iter().find(|(body, _)| body.contains(&place)).map(|(_, name)| &**name);
        let name = naming::demangled(frame.func_name().or_else(exported)?);
        (!naming::is_library(frame.module().name(), &name)).then(|| name.into())
    }
}

fn advice(wanted: &str, table: &Table) -> String {
    let mut names: Vec<_> = table.0.iter().map(|(_, raw)| naming::demangled(raw)).collect();
    names.sort();
    names.dedup();
    let containing =
        names.iter().filter(|name| name.to_lowercase().contains(&wanted.to_lowercase()));
    let containing: Vec<_> = containing.take(SUGGESTED).map(|name| format!("`{name}`")).collect();
    if !containing.is_empty() {
        return format!("did you mean {}?", containing.join(" or "));
    }
    Some(suggest(wanted, names.iter().map(String::as_str)))
        .filter(|help| help.ends_with('?') || (1..=2 * SUGGESTED).contains(&names.len()))
        .unwrap_or(
            "build it with its name section, and keep that function from being inlined".into(),
        )
}
