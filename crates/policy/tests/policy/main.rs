//! Tests of the policy crate through its public API, and the helpers that they share.

mod annotations;
mod cluster;
mod documents;
mod grammar;
mod image;
mod node;
mod origins;
mod plans;
mod resources;
mod round_trip;
mod verdicts;

use wasmlsm_policy::Policy;

/// Parses `KEY=VALUE` annotations into a policy. An error is the text that a container client would
/// show.
fn policy(pairs: &[&str]) -> Result<Policy, String> {
    let pairs: Vec<_> = (pairs.iter().map(|pair| pair.split_once('=').unwrap()))
        .map(|(key, value)| (format!("wasmlsm.io/{key}"), value))
        .collect();
    let pairs = pairs.iter().map(|(key, value)| (key.as_str(), *value));
    Policy::from_annotations(pairs, Some("/work".as_ref())).map_err(|errors| errors.to_string())
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, String>, expected: &str) {
    let message = result.unwrap_err();
    assert!(message.contains(expected), "`{expected}` is not in: {message}");
}

fn texts<R: ToString>(rules: &[R]) -> Vec<String> {
    rules.iter().map(R::to_string).collect()
}
