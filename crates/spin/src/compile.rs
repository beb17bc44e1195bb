//! Has the components of an application compiled in parallel.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result, anyhow};

use crate::application::{Application, Component};

impl Application {
    /// Calls `compile` once for each distinct Wasm of the components, on up to `threads` threads.
    /// Returns the results by digest. After a failure, no further call begins.
    pub fn compile_each<T: Send>(
        &self,
        threads: usize,
        compile: impl Fn(&Component) -> Result<T> + Sync,
    ) -> Result<BTreeMap<String, T>> {
        let by_digest =
            BTreeMap::from_iter(self.components.iter().rev().map(|it| (&it.digest, it)));
        let (queue, next) = (Vec::from_iter(by_digest.into_values()), AtomicUsize::new(0));
        let work = || -> Result<Vec<(String, T)>> {
            let mut compiled = Vec::new();
            while let Some(component) = queue.get(next.fetch_add(1, Ordering::SeqCst)) {
                let code = compile(component)
                    .inspect_err(|_| next.store(queue.len(), Ordering::SeqCst))
                    .with_context(|| format!("the component `{}`", component.id))?;
                compiled.push((component.digest.clone(), code));
            }
            Ok(compiled)
        };
        thread::scope(|scope| {
            let others = (1..threads.min(queue.len()))
                .map(|_| thread::Builder::new().spawn_scoped(scope, work))
                .collect::<Result<Vec<_>, _>>()?;
            let mut results = vec![work()];
            for other in others {
                results.push(other.join().unwrap_or_else(|_| Err(anyhow!("a compile panicked"))));
            }
            Ok(results.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
        })
    }
}
