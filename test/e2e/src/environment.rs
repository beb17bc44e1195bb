//! Reads the environment variables with which `hack/test` describes the test node.

/// Returns the variable `name`, and panics if the tests were started without it.
pub(crate) fn required_env(name: &str) -> String {
    std::env::var(name)
        .unwrap_or_else(|_| panic!("{name} is not set: run these tests with hack/test"))
}
