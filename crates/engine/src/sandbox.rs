//! Implements runwasi's [`Sandbox`]: instantiates linked code, calls its entrypoint and returns its
//! exit status.
//!
//! Despite the trait's name, nothing here restricts the process. The caller must have applied
//! Landlock and seccomp before it runs a guest.

use std::num::NonZeroU32;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use containerd_shim_wasm::sandbox::Sandbox;
use containerd_shim_wasm::sandbox::context::RuntimeContext;
use wasmlsm_policy::HttpLimits;
use wasmlsm_services::Stores;
use wasmtime::component::types::ComponentItem;
use wasmtime::component::{self, Val as ComponentVal};
use wasmtime::{ExternType, InstancePre, Store, Val};
use wasmtime_wasi::{I32Exit, p2, p3};

use crate::application::Router;
use crate::code::{Code, DEFAULT_FUNCTION, Linked};
use crate::context::GuestContext;
use crate::linked_application::LinkedApplication;
use crate::server::{self, Listener, ProcessLimits, ServedComponent, Server};
use crate::wasi::{AbortingStore, ComponentHost, InstanceConfig, ModuleHost};

/// The exit status after a trap. It is the status of a native program that aborts (128 +
/// `SIGABRT`).
pub const TRAP_STATUS: i32 = 134;

/// A guest that is ready to run. runwasi requires `Default`; the default value has no guest and
/// fails to run.
#[derive(Default)]
pub struct WasmSandbox {
    guest: Option<(Program, Arc<GuestContext>)>,
    listener: Mutex<Option<Listener>>,
    server: server::Settings,
    stores: Arc<Stores>,
}

enum Program {
    Code(Code),
    Application(Vec<ServedComponent>, Arc<dyn Router>),
}

impl WasmSandbox {
    /// Prepares `code` to run with `guest`. No guest code runs yet, not even a start function.
    ///
    /// Code that [serves HTTP](Code::serves_http) needs a `listener`.
    pub fn new(code: Code, guest: GuestContext, listener: Option<Listener>) -> Self {
        Self {
            guest: Some((Program::Code(code), Arc::new(guest))),
            listener: Mutex::new(listener),
            ..Self::default()
        }
    }

    /// Prepares to serve `application` on `listener`. Its components share the gate and the TLS
    /// roots of `task`, and have their own preopens.
    pub fn for_application(
        application: LinkedApplication,
        task: GuestContext,
        listener: Option<Listener>,
    ) -> Self {
        let (components, router) = application.into_served(&task);
        Self {
            guest: Some((Program::Application(components, router), Arc::new(task))),
            listener: Mutex::new(listener),
            ..Self::default()
        }
    }

    /// Lets each instance of an HTTP server handle up to `reuse` requests, one after another. By
    /// default each request gets a new instance.
    pub fn reusing(self, reuse: Option<NonZeroU32>) -> Self {
        Self { server: server::Settings { reuse, ..self.server }, ..self }
    }

    /// Gives an HTTP server the limits in `http`. Those that are not set follow from `process`.
    pub fn limited_by(self, http: HttpLimits, process: ProcessLimits) -> Self {
        Self { server: server::Settings { http, process, ..self.server }, ..self }
    }

    /// Lets a guest without a manifest open each of `stores`. By default there is one, in memory.
    pub fn with_stores(self, stores: Arc<Stores>) -> Self {
        Self { stores, ..self }
    }

    fn guest(&self) -> Result<&(Program, Arc<GuestContext>)> {
        self.guest
            .as_ref()
            .context("this sandbox has no code to run; create it with `WasmSandbox::new`")
    }

    /// The HTTP server that the entrypoint of `context` starts, if it starts one.
    fn server(&self, context: &impl RuntimeContext) -> Result<Option<Server>> {
        let server = match self.guest()? {
            (Program::Application(components, router), _) => {
                Server::new(components, Some(router.clone()), &self.server)
            }
            (Program::Code(code @ Code { linked: Linked::Component(linked), .. }), guest)
                if code.serves_http(context) =>
            {
                let config = Arc::new(InstanceConfig::new(context, &self.stores));
                let component =
                    ServedComponent { linked: linked.clone(), guest: guest.clone(), config };
                Server::new(&[component], None, &self.server)
            }
            (Program::Code(_), _) => return Ok(None),
        };
        server.map(Some)
    }
}

impl Sandbox for WasmSandbox {
    async fn can_handle(&self, context: &impl RuntimeContext) -> Result<()> {
        let function = context.entrypoint().func;
        let (None, (Program::Code(code), _)) = (self.server(context)?, self.guest()?) else {
            return Ok(());
        };
        let callable: Vec<_> = match &code.linked {
            Linked::Module(linked) => (linked.module().exports())
                .filter(
                    |export| matches!(export.ty(), ExternType::Func(ty) if ty.params().len() == 0),
                )
                .map(|export| export.name().to_owned())
                .collect(),
            Linked::Component(linked) => {
                if function == DEFAULT_FUNCTION && is_command(linked) {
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
        let advice = match &callable[..callable.len().min(8)] {
            [] => "build it as a WASI command".into(),
            names => format!("name one of these after `#`: {}", names.join(", ")),
        };
        bail!("it exports no function `{function}` that takes no arguments; {advice}")
    }

    async fn run_wasi(&self, context: &impl RuntimeContext) -> Result<i32> {
        let (program, guest) = self.guest()?;
        // A process that is exec'd into a tainted task must drop its startup rules before it runs.
        guest.gate.sync_taint();
        let function = context.entrypoint().func;
        let outcome = match (self.server(context)?, program) {
            (None, Program::Code(code)) => {
                let config = InstanceConfig::new(context, &self.stores);
                match &code.linked {
                    Linked::Module(linked) => {
                        run_module(linked, ModuleHost::new(guest, &config)?, &function).await
                    }
                    Linked::Component(linked) => {
                        run_component(linked, ComponentHost::new(guest, &config)?, &function).await
                    }
                }
            }
            (server, _) => {
                let listener = self.listener.lock().ok().and_then(|mut listener| listener.take());
                let (server, listener) = (server.zip(listener))
                    .context("the component serves HTTP, but the sandbox has no listener")?;
                server.serve(listener, guest.gate.reporter()).await?;
                Ok(0)
            }
        };
        guest.gate.reporter().finish();
        Ok(outcome.unwrap_or_else(|error| match error.downcast_ref() {
            Some(I32Exit(status)) => *status,
            None => {
                guest.gate.reporter().report_trap(&error);
                TRAP_STATUS
            }
        }))
    }
}

async fn run_module(
    linked: &InstancePre<ModuleHost>,
    host: ModuleHost,
    name: &str,
) -> wasmtime::Result<i32> {
    let mut store = Store::new(linked.module().engine(), host);
    let instance = linked.instantiate_async(&mut store).await?;
    // A reactor module exports its constructors as `_initialize`, which must run before any other
    // export. A command module runs them itself in `_start`.
    let initialize =
        Some("_initialize").filter(|initialize| ![DEFAULT_FUNCTION, initialize].contains(&name));
    for name in initialize.into_iter().chain([name]) {
        if let Some(function) = instance.get_func(&mut store, name) {
            let mut results = vec![Val::I32(0); function.ty(&store).results().len()];
            function.call_async(&mut store, &[], &mut results).await?;
        }
    }
    Ok(0)
}

/// Whether the component exports `wasi:cli/run` of WASI 0.2 or 0.3.
fn is_command(linked: &component::InstancePre<ComponentHost>) -> bool {
    p3::bindings::CommandPre::new(linked.clone()).is_ok()
        || p2::bindings::CommandPre::new(linked.clone()).is_ok()
}

/// Calls `wasi:cli/run`. If a component exports both versions, that of WASI 0.3 is the program:
/// the other is the stub `main` that a toolchain for WASI 0.2 requires.
async fn run_command(
    linked: &component::InstancePre<ComponentHost>,
    store: &mut Store<ComponentHost>,
) -> wasmtime::Result<Result<(), ()>> {
    if let Ok(command) = p3::bindings::CommandPre::new(linked.clone()) {
        let command = command.instantiate_async(&mut *store).await?;
        return store
            .run_concurrent(async |store| command.wasi_cli_run().call_run(store).await)
            .await?;
    }
    let command = p2::bindings::CommandPre::new(linked.clone())?;
    command.instantiate_async(&mut *store).await?.wasi_cli_run().call_run(store).await
}

async fn run_component(
    linked: &component::InstancePre<ComponentHost>,
    host: ComponentHost,
    name: &str,
) -> wasmtime::Result<i32> {
    let mut store = AbortingStore(Store::new(linked.engine(), host));
    // An HTTP component is compiled with epoch checks, and would trap at once without a deadline.
    // Nothing advances the epoch here, so the deadline is never reached.
    store.0.set_epoch_deadline(1);
    if name == DEFAULT_FUNCTION {
        return Ok(run_command(linked, &mut store.0).await?.is_err().into());
    }
    let instance = linked.instantiate_async(&mut store.0).await?;
    let Some(function) = instance.get_func(&mut store.0, name) else {
        wasmtime::bail!("there is no function `{name}`");
    };
    let mut results = vec![ComponentVal::Bool(false); function.ty(&store.0).results().len()];
    function.call_async(&mut store.0, &[], &mut results).await?;
    Ok(matches!(results[..], [ComponentVal::Result(Err(_))]).into())
}
