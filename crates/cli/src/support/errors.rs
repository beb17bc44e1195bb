//! Prints errors to stderr.

use wasmlsm_policy::{Diagnostic, Diagnostics};

/// Prints policy errors, each with its source line and the faulty part underlined.
pub fn print_diagnostics(errors: &[Diagnostic]) {
    for error in errors.iter().take(Diagnostics::MAX_ERRORS) {
        anstream::eprintln!("{}\n", error.underlined());
    }
    if errors.len() >= Diagnostics::MAX_ERRORS {
        anstream::eprintln!("Only the first {} errors are shown.", Diagnostics::MAX_ERRORS);
    }
}

/// Prints `error` with its causes or, for errors in a policy, with their source lines.
pub fn report(error: &anyhow::Error) {
    match error.downcast_ref::<Diagnostics>() {
        Some(Diagnostics(errors)) => print_diagnostics(errors),
        None => anstream::eprintln!("error: {error:#}"),
    }
}
