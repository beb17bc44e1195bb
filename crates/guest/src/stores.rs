//! Serves a guest's stores in Redis. This code runs outside the sandbox, in the shim's store process
//! or in `wasmlsm run`, so the guest needs no rule for a server and never learns its address.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use wasmlsm_engine::lookup::Resolver;
use wasmlsm_policy::rule::{Action, NetRule};
use wasmlsm_policy::{NetAccess, Policy};
pub use wasmlsm_services::{RuntimeConfig, StoreServer};
use wasmlsm_spin::Application;

use crate::NetworkConfig;

/// Parses a runtime configuration. For an `application` it keeps only the stores that some component
/// lists, and fails if one of those is not defined.
pub fn parse(bytes: &[u8], application: Option<&Application>) -> Result<RuntimeConfig> {
    let config = RuntimeConfig::parse(bytes)?;
    let Some(application) = application else { return Ok(config) };
    let listed = application.components.iter().flat_map(|component| {
        component.key_value_stores.iter().map(|label| (&*component.id, &**label))
    });
    config.narrow_to(&Vec::from_iter(listed))
}

/// The rules for the lookups of a store's server. Whoever deploys the task chooses the name, and
/// the server's address is checked against the ceilings afterwards.
pub fn lookup_rules() -> NetAccess {
    NetAccess { allow: vec![NetRule::everywhere(Action::Connect)], deny: Vec::new() }
}

/// Collects what [`serve`] needs. TLS trusts `ca_certificates` and the node's roots, as it does for
/// the guest's own requests.
pub fn server(config: RuntimeConfig, policy: &Policy, ca_certificates: &str) -> StoreServer {
    let roots = NetworkConfig::new(&lookup_rules(), ca_certificates, false).roots;
    let ceilings = policy.ceilings.iter().map(|ceiling| NetAccess::of(&ceiling.policy)).collect();
    StoreServer { config, roots, ceilings }
}

/// Answers the guest on `socket` until it has exited. `lookups` leads to [`crate::dns::serve`].
pub fn serve(server: StoreServer, socket: OwnedFd, lookups: OwnedFd) -> Result<()> {
    let resolver = Arc::new(Resolver(lookups));
    server.serve(
        socket,
        Box::new(move |name| {
            let resolver = resolver.clone();
            Box::pin(async move { resolver.resolve(&name).await.unwrap_or_default() })
        }),
    )
}
