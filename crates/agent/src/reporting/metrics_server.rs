//! Serves `/metrics` and `/readyz`. The port is open to the cluster, so it serves nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

use super::metrics::Metrics;

/// These limits keep idle clients from using up the agent's memory and descriptors.
const MAX_CONNECTIONS: usize = 64;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST_BYTES: usize = 16 << 10;
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>, is_ready: Arc<AtomicBool>) {
    let mut registry = Registry::default();
    registry.register_collector(Box::new(metrics));
    let (registry, slots) = (Arc::new(registry), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    while let Ok(slot) = slots.clone().acquire_owned().await {
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                tracing::warn!("cannot accept a connection for metrics: {error}");
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
        };
        let (registry, is_ready) = (registry.clone(), is_ready.load(Ordering::Relaxed));
        let service = service_fn(move |request| {
            std::future::ready(respond(request.uri().path(), &registry, is_ready))
        });
        let connection = (http1::Builder::new().keep_alive(false).max_buf_size(MAX_REQUEST_BYTES))
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move {
            // A broken or slow connection is the client's to report.
            let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
            drop(slot);
        });
    }
}

fn respond(
    path: &str,
    registry: &Registry,
    is_ready: bool,
) -> anyhow::Result<Response<Full<Bytes>>> {
    let (response, mut body) = (Response::builder(), String::new());
    let response = match path {
        "/metrics" => {
            prometheus_client::encoding::text::encode(&mut body, registry)?;
            response.header(header::CONTENT_TYPE, OPEN_METRICS)
        }
        "/readyz" if is_ready => response,
        "/readyz" => response.status(StatusCode::SERVICE_UNAVAILABLE),
        _ => response.status(StatusCode::NOT_FOUND),
    };
    Ok(response.body(body.into())?)
}
