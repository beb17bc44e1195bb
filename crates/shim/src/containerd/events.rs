//! Publishes task events to containerd in order, and retries them while containerd restarts.
//!
//! `containerd_shim` has a publisher, which is not used for two reasons. Its connection wakes a
//! thread every 10 ms, and it finds an event's type name by reflection, which keeps 300 KiB of
//! protobuf descriptors on the heap.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use containerd_shim::protos::shim::events::{Envelope, ForwardRequest};
use containerd_shim::protos::ttrpc::{Code, Request};
use containerd_shim::util;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// If containerd is down for longer than this many retries, it asks for the state of each task when
/// it is back.
const MAX_RETRIES: u32 = 30;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

/// A handle to the server's queue of events.
#[derive(Clone)]
pub struct EventPublisher(Arc<Shared>);

struct Shared {
    address: String,
    namespace: String,
    /// An event stays in the queue until it has been delivered.
    queue: Mutex<VecDeque<Envelope>>,
    changed: Condvar,
}

impl EventPublisher {
    pub fn new(address: String, namespace: String) -> Self {
        Self(Arc::new(Shared {
            address,
            namespace,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    /// Starts the thread that delivers the events.
    pub fn start(&self) {
        let shared = self.0.clone();
        std::thread::spawn(move || shared.deliver());
    }

    pub fn publish(&self, event: impl Event + Message) {
        match self.0.envelope(&event) {
            Ok(envelope) => self.0.queue().push_back(envelope),
            Err(error) => log::warn!("cannot publish {}: {error}", event.topic()),
        }
        self.0.changed.notify_all();
    }

    /// Waits up to [`FLUSH_TIMEOUT`] for the queued events to be delivered.
    pub fn flush(&self) {
        drop(
            self.0
                .changed
                .wait_timeout_while(self.0.queue(), FLUSH_TIMEOUT, |queue| !queue.is_empty()),
        );
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, VecDeque<Envelope>> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn envelope<E: Event + Message>(&self, event: &E) -> Result<Envelope> {
        let (type_url, value) = (format!("containerd.events.{}", E::NAME), event.write_to_bytes()?);
        Ok(Envelope {
            timestamp: Some(util::timestamp()?).into(),
            namespace: self.namespace.clone(),
            topic: event.topic(),
            event: Some(Any { type_url, value, ..Any::default() }).into(),
            ..Envelope::default()
        })
    }

    fn deliver(&self) -> ! {
        loop {
            let queue = self.changed.wait_while(self.queue(), |queue| queue.is_empty());
            let envelope = queue.unwrap_or_else(PoisonError::into_inner)[0].clone();
            for attempt in 0..=MAX_RETRIES {
                match self.forward(envelope.clone()) {
                    Ok(()) => break,
                    Err(error) if attempt == MAX_RETRIES => {
                        log::warn!("cannot publish {}: {error}", envelope.topic);
                    }
                    Err(_) => std::thread::sleep(RETRY_INTERVAL),
                }
            }
            self.queue().pop_front();
            self.changed.notify_all();
        }
    }

    fn forward(&self, envelope: Envelope) -> Result<()> {
        let forward = ForwardRequest { envelope: Some(envelope).into(), ..Default::default() };
        let request = Request {
            service: "containerd.services.events.ttrpc.v1.Events".into(),
            method: "Forward".into(),
            payload: forward.write_to_bytes()?,
            ..Request::default()
        };
        let containerd = UnixStream::connect(&self.address)?;
        let status = super::ttrpc_call::call(containerd, &request, CALL_TIMEOUT)?.status;
        ensure!(status.code() == Code::OK, "containerd says: {}", status.message);
        Ok(())
    }
}
