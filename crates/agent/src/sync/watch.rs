//! Watches one kind of object for as long as the agent runs.

use std::fmt::Debug;
use std::hash::{BuildHasher, RandomState};
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;

/// Each watch is renewed after this many seconds, which bounds how long a connection can be dead
/// without the agent noticing.
const WATCH_SECONDS: u32 = 30;
/// How long any request may go without an answer.
pub const READ_TIMEOUT: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);
/// A page is held in memory as a whole, and tenants choose how large their objects are.
const PAGE_SIZE: u32 = 10;
const RETRY_DELAY: Duration = Duration::from_secs(2);

/// Sleeps for a random time between half of `mean` and one and a half times `mean`, so that the
/// agents of a cluster do not all act at the same moment.
pub async fn sleep_about(mean: Duration) {
    let percent = u32::try_from(RandomState::new().hash_one(()) % 100).unwrap_or_default();
    tokio::time::sleep(mean * (50 + percent) / 100).await;
}

/// Passes each event of the objects that match the field selector `fields` to `handle`. `name` is
/// what the log calls the objects.
pub async fn follow<K>(
    api: Api<K>,
    name: &str,
    fields: Option<String>,
    mut handle: impl FnMut(Event<K>),
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
    let config = watcher::Config { field_selector: fields, ..config };
    let mut last_error = String::new();
    loop {
        let mut events = pin!(watcher::watcher(api.clone(), config.clone()));
        while let Some(event) = events.next().await {
            match event {
                Ok(event) => {
                    if !matches!(event, Event::Init) {
                        last_error.clear();
                    }
                    handle(event);
                    // A page's objects arrive without a pause, and must not delay the other watches.
                    tokio::task::yield_now().await;
                }
                Err(error) => {
                    if last_error != error.to_string() {
                        last_error = error.to_string();
                        tracing::warn!("cannot watch {name}, and will try again: {error}");
                    }
                    sleep_about(RETRY_DELAY).await;
                    // The watcher would go on asking for a version that the server has rejected.
                    if matches!(error, watcher::Error::WatchError(_)) {
                        break;
                    }
                }
            }
        }
    }
}
