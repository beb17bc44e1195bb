//! The compiler's process. A module is hostile input, so it reads one only once it has nothing else.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use wasmlsm_engine::{WasmCompiler, compile_with};
use wasmlsm_policy::printable;

/// The argument with which a program is to call [`main`].
pub const ACTION: &str = "compile";
/// A module is held in memory while it is compiled.
pub const LARGEST_MODULE: u64 = 512 << 20;
/// The error of a compile that nobody wants any more.
pub const CANCELLED: &str = "its compile was cancelled";
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const LARGEST_CODE: u64 = 4 << 30;
const TIMEOUT: Duration = Duration::from_secs(600);
const LONGEST_ERROR: usize = 2000;
/// On the compiler's stderr, it stands for one hundredth of the functions.
const STEP: u8 = 0x01;

/// Refuses a module of that many `bytes`, if they are too many.
pub fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= LARGEST_MODULE,
        "it is larger than {} MiB; move its data into files",
        LARGEST_MODULE >> 20
    );
    Ok(())
}

/// Compiles stdin to stdout.
pub fn main() -> Result<()> {
    // What a shim receives from its workers survives `execve`, and one such line leads to root.
    // SAFETY: the program has just started, and owns no descriptor but its stdio.
    unsafe { crate::descriptors::close_all_but(Vec::new()) }?;
    rustix::thread::set_name(c"wasmlsm-compile")?;
    wasmlsm_confine::compiler::restrict()?;
    // After the change of user, which would clear it.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut module = Vec::new();
    io::stdin().read_to_end(&mut module)?;
    wasmlsm_engine::progress::watch(&module, || drop(io::stderr().write(&[STEP])));
    let mut stdout = io::stdout();
    stdout.write_all(&compile_with(&WasmCompiler::new()?, module)?)?;
    Ok(stdout.flush()?)
}

/// This program as the compiler, on that many `threads`.
pub fn command(threads: usize) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(ACTION).env_clear().env("RAYON_NUM_THREADS", threads.to_string()).current_dir("/");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// That the compiler ran out of memory, by all signs.
#[derive(Debug)]
pub struct Starved;

impl std::fmt::Display for Starved {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the compiler was killed, most likely for lack of memory")
    }
}

/// Has `child`, which [`command`] has made and whose pidfd is `handle`, compile `module`.
///
/// `step` is called for each hundredth. `wait` gives the exit status, or 128 and the signal.
pub fn drive(
    child: (Child, OwnedFd),
    module: &[u8],
    step: impl Fn() + Send,
    wait: impl FnOnce(&mut Child) -> i32,
) -> Result<Vec<u8>> {
    drive_unless(&AtomicBool::new(false), child, module, step, wait)
}

/// The same as [`drive`], but it kills the compiler and fails once `cancelled` is set.
pub fn drive_unless(
    cancelled: &AtomicBool,
    (mut child, handle): (Child, OwnedFd),
    module: &[u8],
    step: impl Fn() + Send,
    wait: impl FnOnce(&mut Child) -> i32,
) -> Result<Vec<u8>> {
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("the compiler has no pipes")?;
    let (mut code, mut error) = (Vec::new(), Vec::new());
    let (working, done) = mpsc::channel::<()>();
    let deadline = Instant::now() + TIMEOUT;
    let (status, sent, read) = std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(CANCEL_CHECK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if cancelled.load(Ordering::SeqCst) || Instant::now() >= deadline {
                    // This fails only if the compiler has ended already.
                    let _ = rustix::process::pidfd_send_signal(&handle, Signal::KILL);
                }
            }
        });
        let sending = scope.spawn(move || stdin.write_all(module));
        let error = &mut error;
        scope.spawn(move || {
            for byte in io::BufReader::new(stderr).bytes().map_while(Result::ok) {
                match byte {
                    STEP => step(),
                    _ => error.extend((error.len() < LONGEST_ERROR).then_some(byte)),
                }
            }
        });
        let read = stdout.take(LARGEST_CODE).read_to_end(&mut code);
        let status = wait(&mut child);
        drop(working);
        (status, sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), read)
    });

    let length = read.context("cannot read the compiler's output")?;
    ensure!((length as u64) < LARGEST_CODE, "its code is too large; make it smaller");
    if status != 0 {
        ensure!(!cancelled.load(Ordering::SeqCst), CANCELLED);
        let seconds = TIMEOUT.as_secs();
        ensure!(
            Instant::now() < deadline,
            "compiling it took over {seconds} seconds; make it smaller"
        );
    }
    let error = printable(String::from_utf8_lossy(&error).trim());
    match status {
        // The first part of a module can be a valid module too.
        0 => sent.map(|()| code).context("cannot send the module to the compiler"),
        1 => bail!("{error}"),
        _ if status == 128 + libc::SIGKILL || error.contains("memory allocation") => bail!(Starved),
        _ => bail!("the compiler failed with status {status}: {error}"),
    }
}
