//! Defines the functions of one interface, each from a closure that returns a future.

use wasmtime::Result;
use wasmtime::component::types::{ComponentFunc, ComponentItem};
use wasmtime::component::{
    ComponentNamedList, Lift, LinkerInstance, Lower, Resource, ResourceType,
};

use super::caller::{Caller, ServicesView, StoreError};

/// The host's type for a handle to a store. The handle is only a number, as
/// [`crate::Services`] explains, so there is nothing to free and no limit on handles.
pub struct StoreHandle;
pub type Store = Resource<StoreHandle>;

/// One interface in a linker, together with what the component imports from it.
pub struct Functions<'a, T: 'static> {
    pub instance: LinkerInstance<'a, T>,
    pub imported: &'a [(&'a str, ComponentItem)],
}

impl<T: ServicesView> Functions<'_, T> {
    /// The type that the component expects of the function `name`, if it imports that.
    pub fn imported_type(&self, name: &str) -> Option<&ComponentFunc> {
        self.imported.iter().find_map(|item| match item {
            (imported, ComponentItem::ComponentFunc(ty)) if *imported == name => Some(ty),
            _ => None,
        })
    }

    /// Defines the resource `name` as a store, with the four methods that WASI and Spin have in
    /// common. `E` is the interface's error type.
    pub fn define_store<E: From<StoreError> + Lower + 'static>(
        &mut self,
        name: &str,
    ) -> Result<()> {
        self.instance.resource(name, ResourceType::host::<StoreHandle>(), |_, _| Ok(()))?;
        let method = |method| format!("[method]{name}.{method}");
        self.define(&method("get"), |caller, (store, key): (Store, String)| async move {
            caller.get(store.rep(), key).await.map_err(E::from)
        })?;
        self.define(
            &method("set"),
            |caller, (store, key, value): (Store, String, Vec<u8>)| async move {
                caller.set(store.rep(), vec![(key, value)]).await.map_err(E::from)
            },
        )?;
        self.define(&method("delete"), |caller, (store, key): (Store, String)| async move {
            caller.delete(store.rep(), vec![key]).await.map_err(E::from)
        })?;
        self.define(&method("exists"), |caller, (store, key): (Store, String)| async move {
            caller.exists(store.rep(), key).await.map_err(E::from)
        })
    }

    /// Defines a function that has a result. It is an `async func` if the component imports it as
    /// one, since Spin's latest interfaces differ from the earlier ones in little else.
    pub fn define<P, R, F>(&mut self, name: &str, call: fn(Caller, P) -> F) -> Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: Lower + 'static,
        F: Future<Output = R> + Send + 'static,
    {
        match self.imported_type(name).map(ComponentFunc::async_) {
            None => Ok(()),
            Some(false) => self.instance.func_wrap_async(name, move |store, parameters| {
                let result = call(store.data().caller(), parameters);
                Box::new(async move { Ok((result.await,)) })
            }),
            Some(true) => self.instance.func_wrap_concurrent(name, move |accessor, parameters| {
                Box::pin(async move {
                    let caller = accessor.with(|mut store| store.data_mut().caller());
                    Ok((call(caller, parameters).await,))
                })
            }),
        }
    }
}
