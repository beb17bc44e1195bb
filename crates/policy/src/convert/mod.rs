//! Converts the policies of other sandboxing tools to wasmlsm policies.
//!
//! A conversion never silently grants more than its source. A rule that has no equivalent is left
//! out and reported. If the closest wasmlsm rule differs from the source's rule, a note says how.

mod bpfcontain;
mod dmng;
mod landlockconfig;
mod reader;

pub use dmng::write as write_dmng;
use reader::Reader;

use crate::diagnostic::Source;
use crate::document::Format;
use crate::document::tree::{Node, Value};
use crate::rule::ParseError;
use crate::{Diagnostic, Diagnostics, Policy, limits};

/// A tool whose policies can be converted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Tool {
    Dmng,
    BpfContain,
    LandlockConfig,
}

/// The result of a conversion.
#[derive(Debug, Clone)]
pub struct Converted {
    /// The policy, with every rule of the source that has an equivalent.
    pub policy: Policy,
    /// The parts of the source that have no equivalent, each with its position.
    pub left_out: Vec<Diagnostic>,
    /// The other ways in which the policy differs from its source.
    pub notes: Vec<&'static str>,
}

/// Converts `text` from the format of `tool`. Errors refer to the input as `name`. If the input has
/// several policies, `pick` is the name of the one to convert.
pub fn convert(
    tool: Tool,
    name: &str,
    text: &str,
    format: Format,
    pick: Option<&str>,
) -> Result<Converted, Diagnostics> {
    limits::check_size(name, text.len())?;
    let mut reader = Reader::default();
    match (Node::parse(text, format), tool) {
        (Err(error), _) => reader.errors.push(error),
        (Ok(root), _) if matches!(root.value, Value::Null) => {
            reader.errors.push(ParseError::new(
                0..0,
                "the file is empty",
                "give the path of the file that has the policy",
            ));
        }
        (Ok(root), Tool::Dmng) => dmng::read(&mut reader, &root, pick),
        (Ok(root), Tool::BpfContain) => bpfcontain::read(&mut reader, &root),
        (Ok(root), Tool::LandlockConfig) => landlockconfig::read(&mut reader, &root),
    }
    let Reader { mut policy, errors, unsupported, notes } = reader;
    for rules in [&mut policy.allow, &mut policy.deny, &mut policy.startup, &mut policy.taint] {
        rules.simplify();
    }
    let source = Source::new(name, text);
    let to_diagnostics = |mut errors: Vec<ParseError>| {
        errors.sort_by_key(|error| error.span.start);
        errors.dedup();
        errors.into_iter().map(|error| error.within(&source)).collect()
    };
    Diagnostics::into_result(
        to_diagnostics(errors),
        Converted { policy, left_out: to_diagnostics(unsupported), notes },
    )
}
