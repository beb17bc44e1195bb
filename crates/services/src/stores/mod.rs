//! The key-value stores of a guest's process, wherever their data is.

mod memory;
pub(crate) mod remote;

use std::collections::BTreeSet;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};

use memory::Memory;
use wasmlsm_policy::{printable, quoted};

use crate::protocol::{Failure, Label, Operation, Outcome};

/// The label of the store that exists without any configuration.
pub(crate) const DEFAULT_LABEL: &str = "default";

pub(crate) fn undefined_store(component: &str, label: &str) -> anyhow::Error {
    let (component, label) = (printable(component), quoted(label));
    anyhow::anyhow!(
        "component `{component}` lists the store {label}, which is not defined; add `[key_value_store.{label}]` to the runtime configuration"
    )
}

/// All key-value stores of one process. Its components and their instances share them.
pub struct Stores {
    /// A store's number is its place in this list.
    labels: Vec<Label>,
    memory: Mutex<Memory>,
    socket: Option<OwnedFd>,
}

/// Only the store `default`, in memory.
impl Default for Stores {
    fn default() -> Self {
        Self::new(Vec::new(), None)
    }
}

impl Stores {
    /// Makes the stores of a runtime configuration. `socket` is the guest's end of the socket that
    /// was given to [`crate::RuntimeConfig::announce`]. This starts no thread.
    pub fn connect(socket: Option<OwnedFd>) -> anyhow::Result<Arc<Self>> {
        let labels = socket.as_ref().map(remote::labels).transpose()?;
        Ok(Arc::new(Self::new(labels.unwrap_or_default(), socket)))
    }

    /// The descriptor that must stay open.
    pub fn socket(&self) -> Option<&OwnedFd> {
        self.socket.as_ref()
    }

    fn new(mut labels: Vec<Label>, socket: Option<OwnedFd>) -> Self {
        if labels.iter().all(|label| label.name != DEFAULT_LABEL) {
            labels.push(Label { name: DEFAULT_LABEL.into(), server: None });
        }
        Self { labels, memory: Mutex::default(), socket }
    }

    /// The labels of the stores, in the order of their numbers.
    pub(crate) fn labels(&self) -> impl Iterator<Item = &str> {
        self.labels.iter().map(|label| &*label.name)
    }

    pub(crate) async fn execute(&self, store: usize, operation: Operation) -> Outcome {
        operation.check()?;
        match self.socket.as_ref().zip(self.labels[store].server) {
            Some((socket, server)) => remote::execute(socket, server, &operation).await,
            None => {
                self.memory.lock().unwrap_or_else(PoisonError::into_inner).execute(store, operation)
            }
        }
    }

    /// Lists every key once, if they would all fit in a store in memory.
    pub(crate) async fn all_keys(&self, store: usize) -> Result<Vec<String>, Failure> {
        let (mut all, mut size, mut cursor) = (BTreeSet::new(), 0, Some(0));
        while let Some(start) = cursor {
            let reply = self.execute(store, Operation::Keys(start)).await?;
            let (keys, next) = reply.into_keys().ok_or(Failure::NoAnswer)?;
            size += keys.iter().map(|key| memory::entry_size(key, &[])).sum::<usize>();
            if size > memory::MAX_SIZE {
                return Err(Failure::TooManyToList);
            }
            all.extend(keys);
            cursor = next;
        }
        Ok(all.into_iter().collect())
    }
}
