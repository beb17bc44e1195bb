//! The hosts by which a component names its own application.

const CHAINING_SUFFIX: &str = ".spin.internal";

/// The target of a request that stays in the process.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum LocalHost {
    /// A relative URL, `self` or `self.alt`. The request is routed as a client's would be.
    Application,
    /// `ID.spin.internal`. The request goes to that component, whatever its routes are.
    Component(String),
}

impl LocalHost {
    /// Returns `None` for a host on the network.
    pub fn parse(host: &str) -> Option<Self> {
        let host = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
        match &*host {
            "" | "self" | "self.alt" => Some(Self::Application),
            _ => host.strip_suffix(CHAINING_SUFFIX).map(|id| Self::Component(id.into())),
        }
    }
}
