//! Connects a descriptor such as that of `/dev/stdout` to the guest's own stream in `wasi:cli`.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;
use wasmtime::component::{Access, FutureConsumer, FutureReader, Source, StreamReader};
use wasmtime::{AsContextMut, Result, StoreContextMut};
use wasmtime_wasi::cli::{WasiCli, WasiCliView};
use wasmtime_wasi::p3::bindings::cli::types::ErrorCode as StreamError;
use wasmtime_wasi::p3::bindings::cli::{stderr, stdin, stdout};
use wasmtime_wasi::p3::bindings::filesystem::types::ErrorCode;

use crate::wasi::host::ComponentHost;

type Store<'a> = StoreContextMut<'a, ComponentHost>;
/// The future that tells the guest how a stream ended.
type Completion<E = ErrorCode> = FutureReader<Result<(), E>>;

pub(super) fn read_stdin(mut store: Store<'_>) -> Result<(StreamReader<u8>, Completion)> {
    let (data, completion) = stdin::HostWithStore::read_via_stream(cli(&mut store))?;
    Ok((data, convert(store, completion)?))
}

pub(super) fn write_stdout(mut store: Store<'_>, data: StreamReader<u8>) -> Result<Completion> {
    let completion = stdout::HostWithStore::write_via_stream(cli(&mut store), data)?;
    convert(store, completion)
}

pub(super) fn write_stderr(mut store: Store<'_>, data: StreamReader<u8>) -> Result<Completion> {
    let completion = stderr::HostWithStore::write_via_stream(cli(&mut store), data)?;
    convert(store, completion)
}

fn cli<'a>(store: &'a mut Store<'_>) -> Access<'a, ComponentHost, WasiCli> {
    Access::<_, WasiCli>::new(store.as_context_mut(), |host| host.cli())
}

/// Turns the completion of a `wasi:cli` stream into that of a file's stream.
fn convert(mut store: Store<'_>, completion: Completion<StreamError>) -> Result<Completion> {
    let (sender, receiver) = oneshot::channel();
    completion.pipe(&mut store, Forwarder(Some(sender)))?;
    FutureReader::new(&mut store, async {
        wasmtime::error::Ok(match receiver.await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(StreamError::Pipe)) => Err(ErrorCode::Pipe),
            _ => Err(ErrorCode::Io),
        })
    })
}

/// Passes a future's value on to a channel.
struct Forwarder(Option<oneshot::Sender<Result<(), StreamError>>>);

impl<D> FutureConsumer<D> for Forwarder {
    type Item = Result<(), StreamError>;

    fn poll_consume(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        store: StoreContextMut<D>,
        mut source: Source<'_, Self::Item>,
        _finish: bool,
    ) -> Poll<Result<()>> {
        let mut value = None;
        source.read(store, &mut value)?;
        // The guest may have dropped its future.
        let _ = value.zip(self.0.take()).map(|(value, sender)| sender.send(value));
        Poll::Ready(Ok(()))
    }
}
