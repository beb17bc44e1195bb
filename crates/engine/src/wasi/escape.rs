//! A test-only import with which a guest makes any system call, as if it had escaped from Wasm. The
//! end-to-end tests use it to show that the kernel enforces the policy without the gate. It is
//! compiled only into a debug build with the `escape` feature.
//!
//! The import takes the string `THREAD,NUMBER,ARGUMENT…`, and returns the call's result or the
//! negated errno. `THREAD` is `own` (the guest's thread), `new` or `pool` (Tokio's blocking pool).
//! An argument is a number, or `s` followed by text, or `x` followed by bytes in hexadecimal. The
//! last two are passed as pointers.

use anyhow::{Context, Result, bail};
use wasmtime::component::Linker as ComponentLinker;
use wasmtime::{Caller, Extern, Linker};

use super::host::{ComponentHost, ModuleHost};

const BUFFER_SIZE: usize = 4096;

pub(crate) fn add_to_module_linker(linker: &mut Linker<ModuleHost>) -> wasmtime::Result<()> {
    let import = |mut caller: Caller<'_, ModuleHost>, start: u32, length: u32| {
        let memory = caller.get_export("memory").and_then(Extern::into_memory);
        let mut line = vec![0; length as usize];
        memory.map(|memory| memory.read(&caller, start as usize, &mut line)).transpose()?;
        run_on_thread(&String::from_utf8(line)?).map_err(wasmtime::Error::from_anyhow)
    };
    linker.func_wrap("$root", "syscall", import).map(drop)
}

pub(crate) fn add_to_component_linker(
    linker: &mut ComponentLinker<ComponentHost>,
) -> wasmtime::Result<()> {
    linker.root().func_wrap("syscall", |_, (line,): (String,)| {
        Ok((run_on_thread(&line).map_err(wasmtime::Error::from_anyhow)?,))
    })
}

fn run_on_thread(line: &str) -> Result<i64> {
    let (thread, call) = line.split_once(',').context("expected `THREAD,NUMBER,ARGUMENT…`")?;
    let (call, (sender, outcome)) = (call.to_owned(), std::sync::mpsc::channel());
    let work = move || drop(sender.send(raw_syscall(&call)));
    match thread {
        "own" => work(),
        "new" => drop(std::thread::spawn(work)),
        "pool" => drop(tokio::task::spawn_blocking(work)),
        _ => bail!("unknown thread `{thread}`; use `own`, `new` or `pool`"),
    }
    outcome.recv()?
}

fn raw_syscall(call: &str) -> Result<i64> {
    let (mut registers, mut buffers) = ([0; 7], [[0_u8; BUFFER_SIZE]; 7]);
    for ((text, register), buffer) in call.split(',').zip(&mut registers).zip(&mut buffers) {
        let bytes = match text.split_at_checked(1) {
            Some(("s", text)) => text.into(),
            Some(("x", hex)) => {
                let byte = |pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
                hex.as_bytes().chunks(2).map(byte).collect::<Result<Vec<_>>>()?
            }
            _ => {
                *register = text.parse()?;
                continue;
            }
        };
        buffer[..bytes.len()].copy_from_slice(&bytes);
        *register = i64::try_from(buffer.as_mut_ptr().expose_provenance())?;
    }
    let [number, a, b, c, d, e, f] = registers;
    // SAFETY: this is deliberately unsound, because it simulates a guest that has escaped. Only the
    // build for the end-to-end tests contains this function.
    Ok(match unsafe { libc::syscall(number, a, b, c, d, e, f) } {
        -1 => -i64::from(std::io::Error::last_os_error().raw_os_error().unwrap_or(0)),
        result => result,
    })
}
