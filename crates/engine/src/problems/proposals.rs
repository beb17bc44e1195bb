//! Tells a module that uses WebAssembly proposals that are off from one that is invalid, and names
//! those proposals.

use wasmparser::{Validator, WasmFeatures};

use super::problem::{Problem, ProblemKind};

/// The version of the component model's binary format, as the header of a component has it.
const COMPONENT_VERSION: u8 = 0x0d;
const DEFAULT_HELP: &str = "build it without that proposal";

/// Returns a problem for each proposal that `binary` needs beyond those that are `enabled`. Fails
/// if no proposal would make Wasmtime accept it.
pub(super) fn find(binary: &[u8], enabled: WasmFeatures) -> Result<Vec<Problem>, Problem> {
    let validate = |features| Validator::new_with_features(features).validate_all(binary).map(drop);
    let mut needed = enabled;
    // An error usually names the proposal that it lacks. If it does not, every proposal is tried.
    while let Err(error) = validate(needed) {
        if needed.is_all() {
            return Err(rejection(binary, &error.to_string()));
        }
        let named = error.missing_wasm_feature().filter(|named| !needed.contains(*named));
        needed |= named.unwrap_or(WasmFeatures::all());
    }
    for proposal in (needed - enabled).iter() {
        if validate(needed - proposal).is_ok() {
            needed -= proposal;
        }
    }
    Ok((needed - enabled).iter_names().map(|(flag, proposal)| describe(flag, proposal)).collect())
}

/// Describes a binary that fails validation with every proposal on.
fn rejection(binary: &[u8], cause: &str) -> Problem {
    let is_over_limit = ["exceeds limit", "exceeds the limit", "too many locals"];
    match binary {
        [0, b'a', b's', b'm', version, 0, 1, 0, ..] if *version != COMPONENT_VERSION => {
            Problem::new(
                ProblemKind::Unsupported,
                format!(
                    "it is a component in version {version} of the binary format, and wasmlsm reads \
                     version {COMPONENT_VERSION}"
                ),
                "build it with a toolchain for WASI 0.2 or 0.3",
            )
        }
        _ if is_over_limit.iter().any(|words| cause.contains(words)) => Problem::new(
            ProblemKind::Unsupported,
            format!("it is over one of Wasmtime's size limits ({cause})"),
            "split that part of it",
        ),
        _ => Problem::invalid(cause),
    }
}

fn describe(flag: &str, proposal: WasmFeatures) -> Problem {
    let name = flag.to_ascii_lowercase().replace('_', "-").replace("cm-", "component-model-");
    let (meaning, help) = match proposal {
        WasmFeatures::THREADS => (
            " (shared memory and atomic instructions)",
            "build it without threads: for `wasm32-wasip1`, with no `-pthread`, `-matomics` or \
             `--shared-memory`",
        ),
        WasmFeatures::LEGACY_EXCEPTIONS => (
            " (the `try` and `catch` instructions)",
            "build it for the standard exceptions, with `-mllvm -wasm-use-legacy-eh=false` in \
             clang 20 or later",
        ),
        _ => ("", DEFAULT_HELP),
    };
    let message = format!("it uses the proposal `{name}`{meaning}, which wasmlsm does not support");
    Problem { names: vec![name], ..Problem::new(ProblemKind::Proposal, message, help) }
}
