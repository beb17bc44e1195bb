//! Maps the components of a Spin application, and describes each of them to the engine.

use std::io::Write;
use std::os::fd::{OwnedFd, RawFd};
use std::sync::Arc;

use anyhow::{Result, ensure};
use rustix::fs::AtFlags;
use wasmlsm_engine::application::{Application, ComponentConfig};
use wasmlsm_engine::{LinkedApplication, cache};
use wasmlsm_policy::{Policy, Preopen};
use wasmlsm_services::{Services, Stores};
use wasmlsm_spin::Component;
use wasmlsm_spin::http::Routes;

use crate::descriptors;

/// Maps the components that have a trigger, and returns them with the descriptors that Wasmtime
/// keeps for their code. `entries` has the cache entry of each component, and `preopens` are the
/// task's.
///
/// # Safety
///
/// Each of `entries` must be an entry of a [`cache::Cache`] that no guest can write to.
pub(crate) unsafe fn map(
    application: &wasmlsm_spin::Application,
    entries: Vec<OwnedFd>,
    preopens: &[Preopen],
    stores: &Arc<Stores>,
    policy: &Policy,
) -> Result<(LinkedApplication, Vec<RawFd>)> {
    ensure!(entries.len() == application.components.len(), "each component needs one cache entry");
    let routes = Routes::new(application)?;
    for warning in routes.warnings() {
        let _ = writeln!(std::io::stderr(), "wasmlsm: {warning}");
    }
    let (components, entries): (Vec<_>, Vec<_>) = (application.components.iter().zip(entries))
        .filter(|(component, _)| routes.serves(&component.id))
        .map(|(component, entry)| Ok((describe(component, preopens, stores)?, entry)))
        .collect::<Result<_>>()?;
    let described = Application { components, router: Arc::new(routes) };
    // SAFETY: only our own compiler writes an entry, and an entry never changes.
    let linked = unsafe { LinkedApplication::map(described, &entries, policy) }?;
    let files =
        entries.iter().map(|entry| rustix::fs::statat(entry, cache::CODE_FILE, AtFlags::empty()));
    let descriptors = descriptors::open_on(&files.collect::<Result<Vec<_>, _>>()?);
    ensure!(
        descriptors.len() == entries.len(),
        "cannot find the descriptor of each component's code"
    );
    Ok((linked, descriptors))
}

fn describe(
    component: &Component,
    preopens: &[Preopen],
    stores: &Arc<Stores>,
) -> Result<ComponentConfig> {
    let Component { id, variables, key_value_stores, .. } = component;
    Ok(ComponentConfig {
        name: id.clone(),
        env: component.environment.clone(),
        preopens: component.preopens(preopens),
        outbound: Arc::new(component.allowed_hosts.clone()),
        services: Arc::new(Services::for_component(
            id,
            variables.clone(),
            key_value_stores,
            stores,
        )?),
    })
}
