//! Task events, delivered in order, and across a restart of containerd.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use containerd_shim::event::Event;
use containerd_shim::protos::protobuf::MessageDyn;
use containerd_shim::protos::ttrpc::context;
use containerd_shim::publisher::RemotePublisher;

const CALL_TIMEOUT_NANOS: i64 = 5_000_000_000;
/// A containerd that is away for longer asks for each task's state when it comes back.
const RETRIES: u32 = 30;
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

type Queue = VecDeque<(String, Box<dyn MessageDyn>)>;

#[derive(Clone)]
pub struct Events(Arc<Shared>);

struct Shared {
    address: String,
    namespace: String,
    /// An event stays in it until it is delivered.
    queue: Mutex<Queue>,
    changed: Condvar,
}

impl Events {
    pub fn new(address: String, namespace: String) -> Self {
        Self(Arc::new(Shared {
            address,
            namespace,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }))
    }

    pub fn start(&self, publisher: RemotePublisher) {
        let shared = self.0.clone();
        std::thread::spawn(move || shared.deliver(publisher));
    }

    pub fn publish(&self, event: impl Event) {
        self.0.queue().push_back((event.topic(), Box::new(event)));
        self.0.changed.notify_all();
    }

    /// Waits a little for what is still queued.
    pub fn flush(&self) {
        drop(
            self.0
                .changed
                .wait_timeout_while(self.0.queue(), FLUSH_TIMEOUT, |queue| !queue.is_empty()),
        );
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn deliver(&self, mut publisher: RemotePublisher) -> ! {
        loop {
            let queue = self.changed.wait_while(self.queue(), |queue| queue.is_empty());
            let queue = queue.unwrap_or_else(PoisonError::into_inner);
            let (topic, event) = (queue[0].0.clone(), queue[0].1.clone_box());
            drop(queue);
            for attempt in 0..=RETRIES {
                let context = context::with_timeout(CALL_TIMEOUT_NANOS);
                match publisher.publish(context, &topic, &self.namespace, event.clone_box()) {
                    Ok(()) => break,
                    Err(error) if attempt == RETRIES => {
                        log::warn!("cannot publish {topic}: {error}")
                    }
                    Err(_) if attempt > 0 => std::thread::sleep(RETRY_PAUSE),
                    Err(_) => {}
                }
                publisher = RemotePublisher::new(&self.address).unwrap_or(publisher);
            }
            self.queue().pop_front();
            self.changed.notify_all();
        }
    }
}
