//! The interfaces `store`, `atomics` and `batch` of `wasi:keyvalue`, in both of its drafts.

use wasmtime::component::types::ComponentFunc;
use wasmtime::component::{ComponentType, Lift, Lower, Resource, ResourceType, Type};
use wasmtime::{Result, StoreContextMut};

use super::caller::{Caller, ServicesView, StoreError};
use super::functions::{Functions, Store};
use crate::protocol::{Digest, Failure, digest};

const LIST_KEYS: &str = "[method]bucket.list-keys";

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum Error {
    #[component(name = "no-such-store")]
    NoSuchStore,
    #[component(name = "access-denied")]
    AccessDenied,
    #[component(name = "other")]
    Other(String),
}

impl From<StoreError> for Error {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::NoSuchStore | StoreError::InvalidHandle => Self::NoSuchStore,
            StoreError::AccessDenied => Self::AccessDenied,
            StoreError::Other(message) => Self::Other(message),
        }
    }
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct KeyResponse<C> {
    keys: Vec<String>,
    cursor: Option<C>,
}

/// A compare-and-swap that has read its key. It keeps a digest and not the value, so that a guest
/// cannot fill the host's memory with copies of one value.
struct Cas {
    store: u32,
    key: String,
    seen: Option<Digest>,
}

#[derive(ComponentType, Lower)]
#[component(variant)]
enum CasError {
    #[component(name = "store-error")]
    StoreError(Error),
    #[component(name = "cas-failed")]
    CasFailed(Resource<Cas>),
}

/// In the first draft a cursor is a number.
pub fn first_store<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    define_bucket(functions)?;
    functions.define(LIST_KEYS, |caller, (store, cursor): (Store, Option<u64>)| async move {
        let (keys, cursor) = caller.keys(store.rep(), cursor.unwrap_or(0)).await?;
        Ok::<_, Error>(KeyResponse { keys, cursor })
    })
}

pub fn second_store<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    define_bucket(functions)?;
    functions.define(LIST_KEYS, |caller, (store, cursor): (Store, Option<String>)| async move {
        let cursor = cursor.map_or(Ok(0), |cursor| cursor.parse());
        let cursor = cursor.map_err(|_| caller.fail(store.rep(), &Failure::InvalidCursor))?;
        let (keys, cursor) = caller.keys(store.rep(), cursor).await?;
        Ok::<_, Error>(KeyResponse { keys, cursor: cursor.map(|cursor| cursor.to_string()) })
    })
}

fn define_bucket<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define_store::<Error>("bucket")?;
    functions.define("open", |caller, (label,): (String,)| async move {
        caller.open(&label).map(Store::new_own).map_err(Error::from)
    })
}

/// In the first draft a counter has no sign.
pub fn first_atomics<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define("increment", |caller, (store, key, delta): (Store, String, u64)| async move {
        let out_of_range = |_| Error::from(caller.fail(store.rep(), &Failure::NotANumber));
        let sum =
            caller.increment(store.rep(), key, delta.try_into().map_err(out_of_range)?).await?;
        u64::try_from(sum).map_err(out_of_range)
    })
}

pub fn second_atomics<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    functions.define(
        "increment",
        |caller, (store, key, delta): (Store, String, i64)| async move {
            caller.increment(store.rep(), key, delta).await.map_err(Error::from)
        },
    )?;
    let atomics = &mut functions.instance;
    atomics.resource("cas", ResourceType::host::<Cas>(), |mut instance, rep| {
        Ok(instance.data_mut().table().delete(Resource::<Cas>::new_own(rep)).map(drop)?)
    })?;
    atomics.func_wrap_async("[static]cas.new", |instance, parameters| {
        Box::new(new_cas(instance, parameters))
    })?;
    atomics.func_wrap_async("[method]cas.current", |instance, parameters| {
        Box::new(current(instance, parameters))
    })?;
    atomics.func_wrap_async("swap", |instance, parameters| Box::new(swap(instance, parameters)))
}

impl Cas {
    /// Reads the key's value, which a later swap then expects.
    async fn read(&mut self, caller: Caller) -> Result<Option<Vec<u8>>, Error> {
        let value = caller.get(self.store, self.key.clone()).await?;
        self.seen = value.as_deref().map(digest);
        Ok(value)
    }
}

async fn new_cas<T: ServicesView>(
    mut instance: StoreContextMut<'_, T>,
    (store, key): (Store, String),
) -> Result<(Result<Resource<Cas>, Error>,)> {
    let (mut cas, caller) = (Cas { store: store.rep(), key, seen: None }, instance.data().caller());
    Ok((match cas.read(caller).await {
        Ok(_) => Ok(instance.data_mut().table().push(cas)?),
        Err(error) => Err(error),
    },))
}

async fn current<T: ServicesView>(
    mut instance: StoreContextMut<'_, T>,
    (cas,): (Resource<Cas>,),
) -> Result<(Result<Option<Vec<u8>>, Error>,)> {
    let caller = instance.data().caller();
    Ok((instance.data_mut().table().get_mut(&cas)?.read(caller).await,))
}

async fn swap<T: ServicesView>(
    mut instance: StoreContextMut<'_, T>,
    (cas, value): (Resource<Cas>, Vec<u8>),
) -> Result<(Result<(), CasError>,)> {
    let caller = instance.data().caller();
    let mut cas = instance.data_mut().table().delete(cas)?;
    Ok((match caller.swap(cas.store, cas.key.clone(), cas.seen, value).await {
        Ok(true) => Ok(()),
        Ok(false) => Err(match cas.read(caller).await {
            Ok(_) => CasError::CasFailed(instance.data_mut().table().push(cas)?),
            Err(error) => CasError::StoreError(error),
        }),
        Err(error) => Err(CasError::StoreError(error.into())),
    },))
}

pub fn batch<T: ServicesView>(functions: &mut Functions<'_, T>) -> Result<()> {
    // The result of `get-many` has changed, and not together with the version.
    if functions.imported_type("get-many").is_some_and(returns_optional_entries) {
        functions.define("get-many", |caller, (store, keys): (Store, Vec<String>)| async move {
            let values = caller.get_many(store.rep(), keys.clone()).await?;
            let entries = keys.into_iter().zip(values).map(|(key, value)| Some((key, value?)));
            Ok::<_, Error>(Vec::from_iter(entries))
        })?;
    } else {
        functions.define("get-many", |caller, (store, keys): (Store, Vec<String>)| async move {
            let values = caller.get_many(store.rep(), keys.clone()).await?;
            Ok::<_, Error>(Vec::from_iter(keys.into_iter().zip(values)))
        })?;
    }
    functions.define(
        "set-many",
        |caller, (store, entries): (Store, Vec<(String, Vec<u8>)>)| async move {
            caller.set(store.rep(), entries).await.map_err(Error::from)
        },
    )?;
    functions.define("delete-many", |caller, (store, keys): (Store, Vec<String>)| async move {
        caller.delete(store.rep(), keys).await.map_err(Error::from)
    })
}

/// Whether `function` returns a `result<list<option<…>>>`.
fn returns_optional_entries(function: &ComponentFunc) -> bool {
    let Some(Type::Result(result)) = function.results().next() else { return false };
    matches!(result.ok(), Some(Type::List(list)) if matches!(list.ty(), Type::Option(_)))
}
