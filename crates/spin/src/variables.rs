//! Gives an application's variables their values, and fills in `{{ templates }}`.
//!
//! Any value may be a secret, so no error here contains one.

use std::cell::Cell;
use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::locked::Variable;
use crate::text::quoted;

/// The most text that all templates of an application may expand to. A short template can repeat a
/// long value many times.
const MAX_EXPANDED_SIZE: usize = 16 << 20;

/// The value of each of an application's variables.
pub(crate) struct Variables<'a> {
    /// The value is `None` for a required variable that has not been set.
    values: BTreeMap<&'a str, Option<&'a str>>,
    remaining_size: Cell<usize>,
}

/// The environment variable that sets the variable `name`.
pub(crate) fn environment_name(name: &str) -> String {
    format!("SPIN_VARIABLE_{}", name.to_ascii_uppercase())
}

/// Takes the defaults of variables from the `environment` of the image's configuration. A container
/// inherits that, so a description of the application must not leave it out.
pub(crate) fn set_defaults<'a>(
    declared: &mut BTreeMap<String, Variable>,
    environment: impl Iterator<Item = &'a str>,
) {
    let environment: BTreeMap<_, _> = environment.filter_map(|pair| pair.split_once('=')).collect();
    for (name, variable) in declared {
        if let Some(value) = environment.get(&*environment_name(name)) {
            variable.default = Some(String::from(*value));
        }
    }
}

/// Fails unless `name` is a variable's name as Spin defines it.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    ensure!(
        name.starts_with(|first: char| first.is_ascii_lowercase()) && name.split('_').all(is_word),
        "{} is not a variable's name; use lower-case words with `_` between them",
        quoted(name)
    );
    Ok(())
}

impl<'a> Variables<'a> {
    /// Takes the value of each `declared` variable from `environment`, or else from its default.
    pub fn new(
        declared: &'a BTreeMap<String, Variable>,
        environment: &BTreeMap<&str, &'a str>,
    ) -> Result<Self> {
        let mut values = BTreeMap::new();
        for (name, variable) in declared {
            check_name(name)?;
            let given = environment.get(&*environment_name(name)).copied();
            values.insert(&**name, given.or(variable.default.as_deref()));
        }
        Ok(Self { values, remaining_size: Cell::new(MAX_EXPANDED_SIZE) })
    }

    /// Fails if a required variable has no value, and names the first few that have none.
    pub fn check_required(&self) -> Result<()> {
        let missing = self.values.iter().filter(|(_, value)| value.is_none()).take(10);
        let missing = Vec::from_iter(missing.map(|(name, _)| {
            let set = quoted(&environment_name(name));
            format!("the required variable {} has no value; set {set}", quoted(name))
        }));
        ensure!(missing.is_empty(), missing.join(", and "));
        Ok(())
    }

    /// Replaces each `{{ name }}` in `template`. Returns `None` if one of them has no value.
    pub fn expand(&self, template: &str) -> Result<Option<String>> {
        let (mut expanded, mut rest, mut is_complete) = (String::new(), template, true);
        while let Some((literal, tail)) = rest.split_once("{{") {
            let (name, after) =
                tail.split_once("}}").context("a `{{` has no `}}`; close the template")?;
            let value = self.values.get(name.trim()).with_context(|| {
                format!("there is no variable {}; add it to `[variables]`", quoted(name.trim()))
            })?;
            is_complete &= value.is_some();
            self.append(&mut expanded, literal)?;
            self.append(&mut expanded, value.unwrap_or_default())?;
            rest = after;
        }
        self.append(&mut expanded, rest)?;
        Ok(is_complete.then_some(expanded))
    }

    fn append(&self, expanded: &mut String, text: &str) -> Result<()> {
        let remaining = self.remaining_size.get().checked_sub(text.len()).with_context(|| {
            let limit = MAX_EXPANDED_SIZE >> 20;
            format!("the templates expand to over {limit} MiB; put large values in files")
        })?;
        self.remaining_size.set(remaining);
        expanded.push_str(text);
        Ok(())
    }
}
