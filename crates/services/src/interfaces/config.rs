//! `wasi:config/store`, and the three versions of Spin's interface to variables.

use wasmlsm_policy::quoted;
use wasmtime::Result;
use wasmtime::component::{ComponentType, Lift, Lower};

use super::caller::{Caller, ServicesView};
use super::functions::Functions;

/// The most characters of a name that an error repeats.
const MAX_SHOWN_NAME: usize = 256;

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum WasiError {
    #[component(name = "upstream")]
    Upstream(String),
    #[component(name = "io")]
    Io(String),
}

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum SpinError {
    #[component(name = "invalid-name")]
    InvalidName(String),
    #[component(name = "undefined")]
    Undefined(String),
    #[component(name = "provider")]
    Provider(String),
    #[component(name = "other")]
    Other(String),
}

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum Spin1Error {
    #[component(name = "provider")]
    Provider(String),
    #[component(name = "invalid-key")]
    InvalidKey(String),
    #[component(name = "invalid-schema")]
    InvalidSchema(String),
    #[component(name = "other")]
    Other(String),
}

pub fn define_wasi<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define("get", |caller, (key,): (String,)| async move {
        Ok::<_, WasiError>(caller.services.values.get(&key).cloned())
    })?;
    functions.define("get-all", |caller, ()| async move {
        Ok::<_, WasiError>(Vec::from_iter(caller.services.values.clone()))
    })
}

pub fn define_spin<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define("get", |caller, (name,): (String,)| async move {
        variable(&caller, &name, SpinError::InvalidName, SpinError::Undefined)
    })
}

pub fn define_spin_1<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define("get-config", |caller, (name,): (String,)| async move {
        variable(&caller, &name, Spin1Error::InvalidKey, Spin1Error::Provider)
    })
}

fn variable<E>(
    caller: &Caller,
    name: &str,
    invalid: fn(String) -> E,
    undefined: fn(String) -> E,
) -> Result<String, E> {
    caller.services.values.get(name).cloned().ok_or_else(|| {
        let shown = quoted(&String::from_iter(name.chars().take(MAX_SHOWN_NAME)));
        if is_spin_name(name) {
            undefined(format!("this component has no variable {shown}"))
        } else {
            invalid(format!("{shown} is not lower-case words with single underscores between"))
        }
    })
}

fn is_spin_name(name: &str) -> bool {
    let is_word = |word: &str| {
        !word.is_empty() && word.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9'))
    };
    name.starts_with(|first: char| first.is_ascii_lowercase()) && name.split('_').all(is_word)
}
