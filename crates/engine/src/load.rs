//! Finds the engine in which a task's compiled code is loaded: one with the settings that the code
//! was compiled with, sized for the task and for what the code needs.

use anyhow::{Context, Result};
use wasmlsm_policy::Policy;
use wasmtime::component::Component;
use wasmtime::{Config, Engine, Module};

use crate::address_space::{self, MemoryLayout};
use crate::{config, server};

/// Calls `load` with each configuration that code can be compiled with, until Wasmtime accepts one.
/// Returns the code with the layout and the configuration that fit it.
fn as_compiled<T>(
    load: impl Fn(&Engine) -> wasmtime::Result<T>,
    policy: &Policy,
) -> Result<(T, MemoryLayout, Config)> {
    let mut first_error = None;
    for layout in MemoryLayout::ALL {
        for interruptible in [false, true] {
            let config = config::for_running(layout, interruptible, policy)?;
            match load(&Engine::new(&config)?) {
                Ok(code) => return Ok((code, layout, config)),
                Err(error) => first_error = first_error.or(Some(error)),
            }
        }
    }
    Err(first_error.context("there is no configuration to load code with")?.into())
}

/// Loads a module. With compact memories it is loaded twice, first to learn what it needs.
pub(crate) fn module(
    load: impl Fn(&Engine) -> wasmtime::Result<Module>,
    policy: &Policy,
) -> Result<Module> {
    let (module, layout, mut config) = as_compiled(&load, policy)?;
    if layout == MemoryLayout::Reserved {
        return Ok(module);
    }
    let stack = module.engine().get_async_stack_size() as u64;
    let room = address_space::room_to_grow(Some(module.resources_required()), stack)?;
    Ok(load(&Engine::new(config.memory_reservation_for_growth(room))?)?)
}

/// Loads a component. It is loaded a second time if what it needs decides the size of a server's
/// pool, or of a command's compact memories.
pub(crate) fn component(
    load: impl Fn(&Engine) -> wasmtime::Result<Component>,
    policy: &Policy,
) -> Result<Component> {
    let (component, layout, mut config) = as_compiled(&load, policy)?;
    let is_server = component.engine().get_epoch_interruption();
    match (layout, is_server) {
        (MemoryLayout::Reserved, true) => {
            let pooled = server::with_instance_pool(config, &component, &policy.http)
                .and_then(|config| load(&Engine::new(&config).ok()?).ok());
            Ok(pooled.unwrap_or(component))
        }
        (MemoryLayout::Compact, false) => {
            let stack = component.engine().get_async_stack_size() as u64;
            let room = address_space::room_to_grow(component.resources_required(), stack)?;
            Ok(load(&Engine::new(config.memory_reservation_for_growth(room))?)?)
        }
        _ => Ok(component),
    }
}
