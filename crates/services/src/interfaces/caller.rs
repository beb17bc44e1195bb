//! What every key-value interface does for the component that calls it, apart from the types.

use std::sync::Arc;

use wasmlsm_policy::{printable, quoted};
use wasmtime::component::ResourceTable;

use crate::component::Services;
use crate::protocol::{Digest, Failure, Operation, Reply};
use crate::stores::DEFAULT_LABEL;

/// The most characters of a label that a message repeats.
const MAX_SHOWN_LABEL: usize = 64;

/// The store data of an instance that can use this crate's interfaces.
pub trait ServicesView: Send + 'static {
    /// The component that the instance belongs to.
    fn caller(&self) -> Caller;
    /// The instance's resources.
    fn table(&mut self) -> &mut ResourceTable;
}

/// Prints a line for the task's operator.
pub trait Warn: Send + Sync {
    /// Prints `line` after `wasmlsm: `.
    fn warn(&self, line: &str);
}

/// The component that makes a call.
pub struct Caller {
    /// Its values and stores.
    pub services: Arc<Services>,
    /// Where its failures are reported.
    pub stderr: Arc<dyn Warn>,
}

/// Why a call on a store failed. Each interface converts this to its own error type.
pub enum StoreError {
    NoSuchStore,
    AccessDenied,
    InvalidHandle,
    Other(String),
}

type Result<T> = std::result::Result<T, StoreError>;

impl Caller {
    pub(super) fn warn(&self, line: &str) {
        if self.services.recent_warnings.is_due(line) {
            match &self.services.id {
                Some(id) => self.stderr.warn(&format!("component `{}`: {line}", printable(id))),
                None => self.stderr.warn(line),
            }
        }
    }

    /// Returns the handle of the store with `label`. This does not contact the store.
    pub(super) fn open(&self, label: &str) -> Result<u32> {
        // Wasmtime and wasmCloud call the default store "".
        let label = if label.is_empty() { DEFAULT_LABEL } else { label };
        let mut allowed = self.services.allowed.iter().zip(0..);
        if let Some((_, handle)) = allowed.find(|((allowed, _), _)| allowed == label) {
            return Ok(handle);
        }
        let label = quoted(&String::from_iter(label.chars().take(MAX_SHOWN_LABEL)));
        if self.services.id.is_some() {
            self.warn(&format!(
                "denied the store {label}; add `key_value_stores = [{label}]` to the component in spin.toml"
            ));
            Err(StoreError::AccessDenied)
        } else {
            self.warn(&format!(
                "there is no store {label}; add `[key_value_store.{label}]` to the runtime configuration"
            ));
            Err(StoreError::NoSuchStore)
        }
    }

    fn store(&self, handle: u32) -> Result<&(String, usize)> {
        self.services.allowed.get(handle as usize).ok_or(StoreError::InvalidHandle)
    }

    /// Describes a `failure` of the store with `handle`, to the guest and to the operator.
    pub(super) fn fail(&self, handle: u32, failure: &Failure) -> StoreError {
        let Ok((label, _)) = self.store(handle) else { return StoreError::InvalidHandle };
        let message = format!("the store {} failed: {failure}", quoted(label));
        self.warn(&message);
        StoreError::Other(message)
    }

    /// Carries out `operation`. `expect` takes the result from the kind of reply that it must have.
    async fn execute<T>(
        &self,
        handle: u32,
        operation: Operation,
        expect: fn(Reply) -> Option<T>,
    ) -> Result<T> {
        let outcome = self.services.stores.execute(self.store(handle)?.1, operation).await;
        let result = outcome.and_then(|reply| expect(reply).ok_or(Failure::NoAnswer));
        result.map_err(|failure| self.fail(handle, &failure))
    }

    pub(super) async fn get(&self, handle: u32, key: String) -> Result<Option<Vec<u8>>> {
        Ok(self.get_many(handle, vec![key]).await?.pop().flatten())
    }

    pub(super) async fn get_many(
        &self,
        handle: u32,
        keys: Vec<String>,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        self.execute(handle, Operation::Get(keys), Reply::into_values).await
    }

    pub(super) async fn exists(&self, handle: u32, key: String) -> Result<bool> {
        self.execute(handle, Operation::Exists(key), Reply::into_bool).await
    }

    pub(super) async fn set(&self, handle: u32, entries: Vec<(String, Vec<u8>)>) -> Result<()> {
        self.execute(handle, Operation::Set(entries), |_| Some(())).await
    }

    pub(super) async fn delete(&self, handle: u32, keys: Vec<String>) -> Result<()> {
        self.execute(handle, Operation::Delete(keys), |_| Some(())).await
    }

    pub(super) async fn keys(
        &self,
        handle: u32,
        cursor: u64,
    ) -> Result<(Vec<String>, Option<u64>)> {
        self.execute(handle, Operation::Keys(cursor), Reply::into_keys).await
    }

    pub(super) async fn all_keys(&self, handle: u32) -> Result<Vec<String>> {
        let keys = self.services.stores.all_keys(self.store(handle)?.1).await;
        keys.map_err(|failure| self.fail(handle, &failure))
    }

    pub(super) async fn increment(&self, handle: u32, key: String, delta: i64) -> Result<i64> {
        self.execute(handle, Operation::Increment(key, delta), Reply::into_number).await
    }

    pub(super) async fn swap(
        &self,
        handle: u32,
        key: String,
        expected: Option<Digest>,
        value: Vec<u8>,
    ) -> Result<bool> {
        self.execute(handle, Operation::Swap { key, expected, value }, Reply::into_bool).await
    }
}
