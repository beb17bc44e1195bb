//! Finds the HTTP handler among a component's exports, and instantiates it.

use anyhow::{Context, Result};
use wasmlsm_services::spin_http;
use wasmtime::Store;
use wasmtime::component::{Component, Instance, InstancePre};
use wasmtime_wasi_http::handler::{Proxy, ProxyPre};
use wasmtime_wasi_http::{p2, p3};

use crate::wasi::ComponentHost;

const P2_HANDLER: &str = "wasi:http/incoming-handler@";
const P3_HANDLER: &str = "wasi:http/handler@";

/// Whether a component that exports the interface `name` is an HTTP handler.
pub(crate) fn is_handler_export(name: &str) -> bool {
    name.starts_with(P2_HANDLER)
        || name.starts_with(P3_HANDLER)
        || name == spin_http::HANDLER_EXPORT
}

/// A linked component whose handler has been found.
pub(super) enum Export {
    Wasi(ProxyPre<ComponentHost>),
    /// A handler that takes and returns each body whole.
    Whole(InstancePre<ComponentHost>, spin_http::Handler),
}

/// The handler of one instance.
pub(super) enum Instantiated {
    Wasi(Proxy),
    Whole(Instance, spin_http::Handler),
}

impl Export {
    /// If `linked` has several handlers, this chooses the newest.
    pub fn find(linked: &InstancePre<ComponentHost>) -> Result<Self> {
        let ty = linked.component().component_type();
        let has = |start| ty.exports(linked.engine()).any(|(name, _)| name.starts_with(start));
        let proxy = match spin_http::Handler::find(linked) {
            _ if has(P3_HANDLER) => p3::bindings::ServicePre::new(linked.clone()).map(ProxyPre::P3),
            Some(handler) if !has(P2_HANDLER) => return Ok(Self::Whole(linked.clone(), handler)),
            _ => p2::bindings::ProxyPre::new(linked.clone()).map(ProxyPre::P2),
        };
        proxy.map(Self::Wasi).map_err(anyhow::Error::from).context(
            "its HTTP handler matches neither `wasi:http/incoming-handler` of WASI 0.2 nor \
             `wasi:http/handler` of WASI 0.3; build it for one of these",
        )
    }

    pub fn component(&self) -> &Component {
        match self {
            Self::Wasi(ProxyPre::P2(proxy)) => proxy.instance_pre().component(),
            Self::Wasi(ProxyPre::P3(service)) => service.instance_pre().component(),
            Self::Whole(linked, _) => linked.component(),
        }
    }

    pub async fn instantiate(
        &self,
        store: &mut Store<ComponentHost>,
    ) -> wasmtime::Result<Instantiated> {
        Ok(match self {
            Self::Wasi(proxy) => Instantiated::Wasi(proxy.instantiate_async(store).await?),
            Self::Whole(linked, handler) => {
                Instantiated::Whole(linked.instantiate_async(store).await?, *handler)
            }
        })
    }
}
