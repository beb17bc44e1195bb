//! A store that aborts the HTTP bodies that its guest has not finished.

use wasmtime::Store;
use wasmtime_wasi_http::p2::body::{HostOutgoingBody, StreamContext};

use super::host::ComponentHost;

/// Aborts every unfinished response or request body when it is dropped.
///
/// Wasmtime aborts a body only if the guest drops it. A body that is dropped with its store, after
/// a trap, an exit or a timeout, would otherwise end as if the guest had finished it.
pub(crate) struct AbortingStore(pub Store<ComponentHost>);

impl Drop for AbortingStore {
    fn drop(&mut self) {
        let resources = self.0.data_mut().table.iter_mut();
        for body in resources.filter_map(|resource| resource.downcast_mut::<HostOutgoingBody>()) {
            // `abort` takes the body by value, but the table's iterator gives only a reference and
            // no index to remove it by. The body is therefore swapped for a placeholder.
            let (placeholder, _) = HostOutgoingBody::new(StreamContext::Response, None, 1, 1);
            std::mem::replace(body, placeholder).abort();
        }
    }
}
