//! For tests alone: an import with which a guest makes any system call, as if it had escaped Wasm.
//!
//! It takes `THREAD,NUMBER,ARGUMENT…`, and returns the result or the negated errno. An argument is
//! a number, or a pointer: to the text after `s`, or to the bytes whose hex digits follow `x`.

use anyhow::{Context, Result, bail};
use wasmtime::component::Linker as ComponentLinker;
use wasmtime::{Caller, Extern, Linker};

use crate::host::{ComponentHost, ModuleHost};

const BUFFER: usize = 4096;

pub(crate) fn offer_to_modules(linker: &mut Linker<ModuleHost>) -> wasmtime::Result<()> {
    let import = |mut caller: Caller<'_, ModuleHost>, start: u32, length: u32| {
        let memory = caller.get_export("memory").and_then(Extern::into_memory);
        let mut line = vec![0; length as usize];
        memory.map(|own| own.read(&caller, start as usize, &mut line)).transpose()?;
        perform(&String::from_utf8(line)?).map_err(wasmtime::Error::from_anyhow)
    };
    linker.func_wrap("$root", "syscall", import).map(drop)
}

pub(crate) fn offer_to_components(
    linker: &mut ComponentLinker<ComponentHost>,
) -> wasmtime::Result<()> {
    linker.root().func_wrap("syscall", |_, (line,): (String,)| {
        Ok((perform(&line).map_err(wasmtime::Error::from_anyhow)?,))
    })
}

fn perform(line: &str) -> Result<i64> {
    let (thread, call) = line.split_once(',').context("no call")?;
    let (call, (sender, outcome)) = (call.to_owned(), std::sync::mpsc::channel());
    let work = move || drop(sender.send(make(&call)));
    match thread {
        "own" => work(),
        "new" => drop(std::thread::spawn(work)),
        "pool" => drop(tokio::task::spawn_blocking(work)),
        _ => bail!("no such thread"),
    }
    outcome.recv()?
}

fn make(call: &str) -> Result<i64> {
    let (mut words, mut buffers) = ([0; 7], [[0_u8; BUFFER]; 7]);
    for ((text, word), buffer) in call.split(',').zip(&mut words).zip(&mut buffers) {
        let bytes = match text.split_at_checked(1) {
            Some(("s", text)) => text.into(),
            Some(("x", hex)) => {
                let byte = |pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
                hex.as_bytes().chunks(2).map(byte).collect::<Result<Vec<_>>>()?
            }
            _ => {
                *word = text.parse()?;
                continue;
            }
        };
        buffer[..bytes.len()].copy_from_slice(&bytes);
        *word = i64::try_from(buffer.as_mut_ptr().expose_provenance())?;
    }
    let [number, a, b, c, d, e, f] = words;
    // SAFETY: there is none, which is its purpose. Only the tests' own build has this function.
    Ok(match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap_or(0)),
        result => result,
    })
}
