//! Gives each running request a thread of its own.
//!
//! A guest's calls can block their thread for any length of time: on a stalled mount, or on a pipe
//! that nobody reads. They must therefore never run on the threads that serve the connections.

use std::io;
use std::pin::Pin;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::ThreadId;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::oneshot;

/// A thread exits if it has had no work for this long.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);

type Job<T> = (Pin<Box<dyn Future<Output = T> + Send>>, oneshot::Sender<T>);

/// A set of threads that each run one future at a time. The caller limits how many run at once.
pub(super) struct RequestThreads<T> {
    /// The threads that wait for a job. The most recently used one is last.
    idle: Mutex<Vec<(ThreadId, Sender<Job<T>>)>>,
}

impl<T: Send + 'static> RequestThreads<T> {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { idle: Mutex::default() })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(ThreadId, Sender<Job<T>>)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `future` on an idle thread or a new one. It can use the current runtime's sockets and
    /// timers. Its output arrives after the future has been dropped.
    pub fn spawn(
        self: &Arc<Self>,
        future: impl Future<Output = T> + Send + 'static,
    ) -> io::Result<oneshot::Receiver<T>> {
        let idle = self.idle().pop();
        let jobs = match idle {
            Some((_, jobs)) => jobs,
            None => {
                let (sender, receiver) = mpsc::channel();
                let (threads, runtime, jobs) = (self.clone(), Handle::current(), sender.clone());
                std::thread::Builder::new()
                    .spawn(move || threads.run_jobs(&runtime, &sender, &receiver))?;
                jobs
            }
        };
        let (sender, output) = oneshot::channel();
        jobs.send((Box::pin(future), sender)).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(output)
    }

    fn run_jobs(&self, runtime: &Handle, sender: &Sender<Job<T>>, jobs: &Receiver<Job<T>>) {
        let id = std::thread::current().id();
        loop {
            if let Ok((future, output_sender)) = jobs.recv_timeout(IDLE_TIMEOUT) {
                let output = runtime.block_on(future);
                self.idle().push((id, sender.clone()));
                let _ = output_sender.send(output);
                continue;
            }
            // A thread that is no longer listed has just been chosen, and its job is on the way.
            let mut idle = self.idle();
            if let Some(index) = idle.iter().position(|(thread, _)| *thread == id) {
                idle.remove(index);
                return;
            }
        }
    }
}
