//! runwasi's [`Sandbox`]: instantiates linked code and calls its entrypoint.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use containerd_shim_wasm::sandbox::Sandbox;
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use wasmlsm_policy::Preopen;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{self, Val as ComponentVal};
use wasmtime::{ExternType, InstancePre, Store, Val};
use wasmtime_wasi::I32Exit;
use wasmtime_wasi::p2::bindings::CommandPre;
use wasmtime_wasi_http::p2::bindings::ProxyPre;

use crate::code::Linked;
use crate::host::{Arguments, ComponentHost, ModuleHost};
use crate::server::{self, AbortingStore, Handler};
use crate::{Code, Gate, Listener, Roots};

/// The exit status after a trap: that of a native program that aborts.
pub const TRAP_STATUS: i32 = 134;
/// That of a server that SIGTERM has stopped.
const STOPPED_STATUS: i32 = 128 + libc::SIGTERM;
/// What runwasi calls the entrypoint when `path#function` names none.
pub(crate) const DEFAULT_FUNCTION: &str = "_start";

/// What a guest is given.
#[derive(Debug)]
pub struct World {
    /// What judges its calls.
    pub gate: Arc<Gate>,
    /// Its folders, `/` first.
    pub preopens: Vec<Preopen>,
    /// Its working directory.
    pub cwd: String,
    /// Whom its outgoing HTTPS trusts.
    pub roots: Roots,
}

/// A guest that is ready to run. The default, which runwasi asks for, has none and runs nothing.
#[derive(Default)]
pub struct WasmSandbox {
    guest: Option<(Code, Arc<World>)>,
    listener: Mutex<Option<Listener>>,
    reuse: Option<NonZeroU32>,
}

impl WasmSandbox {
    /// `code` in `world`. None of it runs yet, not even a start function.
    ///
    /// Code that [serves HTTP](Code::serves_http) needs a `listener`.
    pub fn new(code: Code, world: World, listener: Option<Listener>) -> Self {
        Self { guest: Some((code, Arc::new(world))), listener: Mutex::new(listener), reuse: None }
    }

    /// Has each instance of a server take that many requests, one after another, in place of one.
    pub fn reusing(self, reuse: Option<NonZeroU32>) -> Self {
        Self { reuse, ..self }
    }

    fn guest(&self) -> Result<&(Code, Arc<World>)> {
        self.guest.as_ref().context("this sandbox was made without code")
    }
}

impl Sandbox for WasmSandbox {
    async fn can_handle(&self, context: &impl RuntimeContext) -> Result<()> {
        let function = context.entrypoint().func;
        let callable: Vec<_> = match &self.guest()?.0.0 {
            Linked::Module(linked) => (linked.module().exports())
                .filter(
                    |export| matches!(export.ty(), ExternType::Func(ty) if ty.params().len() == 0),
                )
                .map(|export| export.name().to_owned())
                .collect(),
            Linked::Component(linked) if self.guest()?.0.serves_http(context) => {
                return proxy(linked).map(drop);
            }
            Linked::Component(linked) => {
                if function == DEFAULT_FUNCTION && CommandPre::new(linked.clone()).is_ok() {
                    return Ok(());
                }
                (linked.component().component_type().exports(linked.engine()))
                    .filter(|(_, export)| {
                        matches!(&export.ty, ComponentItem::ComponentFunc(ty) if ty.params().len() == 0)
                    })
                    .map(|(name, _)| name.to_owned())
                    .collect()
            }
        };
        if callable.contains(&function) {
            return Ok(());
        }
        let others = match &callable[..callable.len().min(8)] {
            [] => "build it as a WASI command".into(),
            names => format!("name one of these after `#`: {}", names.join(", ")),
        };
        bail!("it exports no function `{function}` that takes no arguments; {others}")
    }

    async fn run_wasi(&self, context: &impl RuntimeContext) -> Result<i32> {
        let (code, world) = self.guest()?;
        // A process that joins a tainted task starts as one.
        world.gate.check_taint();
        let function = context.entrypoint().func;
        let arguments = Arguments::of(context, !code.serves_http(context));
        let outcome = match &code.0 {
            Linked::Component(linked) if code.serves_http(context) => {
                let listener = self
                    .listener
                    .lock()
                    .ok()
                    .and_then(|mut own| own.take())
                    .context("it serves HTTP, and has no listener")?;
                server::serve(
                    listener,
                    Arc::new(Handler::new(proxy(linked)?, world.clone(), arguments, self.reuse)?),
                )
                .await?;
                Ok(STOPPED_STATUS)
            }
            Linked::Module(linked) => {
                run_module(linked, ModuleHost::new(world, &arguments)?, &function).await
            }
            Linked::Component(linked) => {
                run_component(linked, ComponentHost::new(world, &arguments)?, &function).await
            }
        };
        world.gate.reporter().finish();
        Ok(outcome.unwrap_or_else(|error| match error.downcast_ref() {
            Some(I32Exit(status)) => *status,
            None => {
                world.gate.reporter().trap(&error);
                TRAP_STATUS
            }
        }))
    }
}

fn proxy(linked: &component::InstancePre<ComponentHost>) -> Result<ProxyPre<ComponentHost>> {
    ProxyPre::new(linked.clone())
        .map_err(anyhow::Error::from)
        .context("its HTTP handler is not that of WASI 0.2")
}

async fn run_module(
    linked: &InstancePre<ModuleHost>,
    host: ModuleHost,
    name: &str,
) -> wasmtime::Result<i32> {
    let mut store = Store::new(linked.module().engine(), host);
    let instance = linked.instantiate_async(&mut store).await?;
    // A reactor's constructors, which a command runs itself.
    let initialize = Some("_initialize").filter(|own| ![DEFAULT_FUNCTION, own].contains(&name));
    for name in initialize.into_iter().chain([name]) {
        if let Some(function) = instance.get_func(&mut store, name) {
            let mut results = vec![Val::I32(0); function.ty(&store).results().len()];
            function.call_async(&mut store, &[], &mut results).await?;
        }
    }
    Ok(0)
}

async fn run_component(
    linked: &component::InstancePre<ComponentHost>,
    host: ComponentHost,
    name: &str,
) -> wasmtime::Result<i32> {
    let mut store = AbortingStore(Store::new(linked.engine(), host));
    // Nothing advances the epoch here, but a server's code would otherwise stop at once.
    store.0.set_epoch_deadline(1);
    if name == DEFAULT_FUNCTION {
        let command = CommandPre::new(linked.clone())?.instantiate_async(&mut store.0).await?;
        return Ok(command.wasi_cli_run().call_run(&mut store.0).await?.is_err().into());
    }
    let instance = linked.instantiate_async(&mut store.0).await?;
    let Some(function) = instance.get_func(&mut store.0, name) else {
        wasmtime::bail!("there is no function `{name}`");
    };
    let mut results = vec![ComponentVal::Bool(false); function.ty(&store.0).results().len()];
    function.call_async(&mut store.0, &[], &mut results).await?;
    Ok(matches!(results[..], [ComponentVal::Result(Err(_))]).into())
}
