//! The compiler process, and the code with which its parent runs it.
//!
//! A module is untrusted input to Cranelift. The compiler therefore gives up its descriptors, its
//! user, all file access and most system calls before it reads the module from stdin.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::Signal;
use wasmlsm_engine::{MemoryLayout, WasmCompiler, compile_with, problems};
use wasmlsm_policy::printable;

#[allow(deprecated)]
pub use crate::deprecated::compiler::*;

/// The command-line argument for which a program must call [`main`].
pub const ACTION: &str = "compile";
/// The size limit of a module. The whole module is in memory while it is compiled.
pub const MAX_MODULE_SIZE: u64 = 512 << 20;
/// The error message of a compile that has been cancelled.
pub const CANCELLED: &str = "its compile was cancelled";
const CANCEL_CHECK_INTERVAL: Duration = Duration::from_millis(50);
const MAX_CODE_SIZE: u64 = 4 << 30;
const COMPILE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ERROR_LENGTH: usize = 10 << 10;
/// The environment variable that tells the compiler its [`Job`].
const JOB_VARIABLE: &str = "WASMLSM_COMPILER_JOB";
/// The compiler writes this byte to its stderr each time it has compiled one percent of the
/// functions.
const PROGRESS_BYTE: u8 = 0x01;

/// What the compiler process does with its module.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Job {
    /// Write the code for a process whose memories have this layout.
    Compile(MemoryLayout),
    /// Write the module's [problems](wasmlsm_engine::Problem) as a JSON list, and compile nothing.
    Check,
}

impl Job {
    const ALL: [Self; 3] =
        [Self::Compile(MemoryLayout::Reserved), Self::Compile(MemoryLayout::Compact), Self::Check];

    fn name(self) -> &'static str {
        match self {
            Self::Compile(MemoryLayout::Reserved) => "compile",
            Self::Compile(MemoryLayout::Compact) => "compile-compact",
            Self::Check => "check",
        }
    }

    fn of_this_process() -> Result<Self> {
        let name = std::env::var(JOB_VARIABLE).unwrap_or("compile".into());
        let job = Self::ALL.into_iter().find(|job| job.name() == name);
        job.with_context(|| format!("{JOB_VARIABLE} names no job of the compiler; unset it"))
    }
}

/// Refuses a module whose size in `bytes` is over the limit.
pub fn check_size(bytes: u64) -> Result<()> {
    ensure!(
        bytes <= MAX_MODULE_SIZE,
        "it is larger than {} MiB; move its data into files",
        MAX_MODULE_SIZE >> 20
    );
    Ok(())
}

/// The compiler's entry point. It confines this process, and compiles stdin to stdout.
pub fn main() -> Result<()> {
    // The descriptors that a shim receives from its workers survive `execve`, and one of them is a
    // socket on which a root worker accepts jobs.
    // SAFETY: the program has just started, so no value in it owns a descriptor other than stdio.
    unsafe { crate::descriptors::close_all_but(Vec::new()) }?;
    rustix::thread::set_name(c"wasmlsm-compile")?;
    wasmlsm_confine::compiler::restrict()?;
    // This must follow the change of user, which clears the parent-death signal.
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut module = Vec::new();
    io::stdin().read_to_end(&mut module)?;
    let output = match Job::of_this_process()? {
        Job::Compile(layout) => {
            wasmlsm_engine::progress::watch(&module, || drop(io::stderr().write(&[PROGRESS_BYTE])));
            compile_with(&WasmCompiler::for_layout(layout)?, module)?
        }
        Job::Check => serde_json::to_vec(&problems::find(&module)?)?,
    };
    let mut stdout = io::stdout();
    stdout.write_all(&output)?;
    Ok(stdout.flush()?)
}

/// Returns the command that runs this program as the compiler, with that number of `threads`.
pub fn command(threads: usize) -> Command {
    command_for(Job::Compile(MemoryLayout::default()), threads)
}

/// Does the same as [`command`], for any `job`.
pub fn command_for(job: Job, threads: usize) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg(ACTION).env_clear().env("RAYON_NUM_THREADS", threads.to_string()).current_dir("/");
    command.env(JOB_VARIABLE, job.name());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The error for a compiler that was killed by a signal or failed to allocate, most likely because
/// it ran out of memory.
#[derive(Debug)]
pub struct CompilerKilled;

impl std::fmt::Display for CompilerKilled {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the compiler was killed, most likely for lack of memory")
    }
}

/// Sends `module` to the compiler `child`, and returns the compiled code. `child` is the process
/// from [`command`] together with its pidfd.
///
/// `on_progress` is called for each percent of the work. `wait` must wait for the child, and return
/// its exit status or 128 plus the number of its signal.
pub fn run(
    child: (Child, OwnedFd),
    module: &[u8],
    on_progress: impl Fn() + Send,
    wait: impl FnOnce(&mut Child) -> i32,
) -> Result<Vec<u8>> {
    run_cancellable(&AtomicBool::new(false), child, module, on_progress, wait)
}

/// Like [`run`], but kills the compiler and fails as soon as `cancelled` is set.
pub fn run_cancellable(
    cancelled: &AtomicBool,
    (mut child, pidfd): (Child, OwnedFd),
    module: &[u8],
    on_progress: impl Fn() + Send,
    wait: impl FnOnce(&mut Child) -> i32,
) -> Result<Vec<u8>> {
    let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
    let ((mut stdin, stdout), stderr) = pipes.context("the compiler has no pipes")?;
    let (mut code, mut error) = (Vec::new(), Vec::new());
    let (working, done) = mpsc::channel::<()>();
    let deadline = Instant::now() + COMPILE_TIMEOUT;
    let (status, sent, read) = std::thread::scope(|scope| {
        scope.spawn(move || {
            while done.recv_timeout(CANCEL_CHECK_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if cancelled.load(Ordering::SeqCst) || Instant::now() >= deadline {
                    // This fails only if the compiler has already exited.
                    let _ = rustix::process::pidfd_send_signal(&pidfd, Signal::KILL);
                }
            }
        });
        let sending = scope.spawn(move || stdin.write_all(module));
        let error = &mut error;
        scope.spawn(move || {
            for byte in io::BufReader::new(stderr).bytes().map_while(Result::ok) {
                match byte {
                    PROGRESS_BYTE => on_progress(),
                    _ => error.extend((error.len() < MAX_ERROR_LENGTH).then_some(byte)),
                }
            }
        });
        let read = stdout.take(MAX_CODE_SIZE).read_to_end(&mut code);
        let status = wait(&mut child);
        drop(working);
        (status, sending.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), read)
    });

    let length = read.context("cannot read the compiler's output")?;
    ensure!((length as u64) < MAX_CODE_SIZE, "its code is too large; make it smaller");
    if status != 0 {
        ensure!(!cancelled.load(Ordering::SeqCst), CANCELLED);
        let seconds = COMPILE_TIMEOUT.as_secs();
        ensure!(
            Instant::now() < deadline,
            "compiling it took over {seconds} seconds; make it smaller"
        );
    }
    let error = printable(String::from_utf8_lossy(&error).trim());
    match status {
        // A module that was sent only in part can still be valid, so a failed write is an error
        // even now.
        0 => sent.map(|()| code).context("cannot send the module to the compiler"),
        1 => bail!("{error}"),
        _ if status == 128 + libc::SIGKILL || error.contains("memory allocation") => {
            bail!(CompilerKilled)
        }
        _ => bail!("the compiler failed with status {status}: {error}"),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::sync::atomic::AtomicUsize;

    use rustix::process::{Pid, PidfdFlags};

    use super::*;

    /// Runs a shell script in the compiler's place. Returns its result and its count of progress.
    fn compile_with_script(
        script: &str,
        module: &[u8],
        is_cancelled: bool,
    ) -> (Result<Vec<u8>>, usize) {
        let mut command = Command::new("sh");
        command.args(["-c", script]).stdin(Stdio::piped());
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let pidfd = rustix::process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty());
        let progress = AtomicUsize::new(0);
        let wait = |child: &mut Child| {
            let status = child.wait().unwrap();
            status.code().unwrap_or_else(|| 128 + status.signal().unwrap())
        };
        let count = || _ = progress.fetch_add(1, Ordering::SeqCst);
        let code =
            run_cancellable(&is_cancelled.into(), (child, pidfd.unwrap()), module, count, wait);
        (code, progress.into_inner())
    }

    #[test]
    fn the_code_and_the_progress_come_back() {
        let (code, progress) = compile_with_script(r"printf '\1\1' >&2; cat", b"code", false);
        assert_eq!((code.unwrap(), progress), (b"code".to_vec(), 2));
    }

    #[test]
    fn the_compilers_error_is_passed_on_without_its_control_characters() {
        let (code, _) = compile_with_script(r"printf 'bad\033[2Jmodule' >&2; exit 1", b"", false);
        let message = code.unwrap_err().to_string();
        assert!(message.starts_with("bad") && !message.contains('\x1b'), "{message:?}");
    }

    #[test]
    fn a_killed_compiler_is_told_from_a_cancelled_one() {
        assert!(
            compile_with_script("kill -9 $$", b"", false).0.unwrap_err().is::<CompilerKilled>()
        );
        let (code, _) = compile_with_script("exec sleep 600", b"", true);
        assert_eq!(code.unwrap_err().to_string(), CANCELLED);
    }

    #[test]
    fn code_for_a_module_that_was_read_only_in_part_is_refused() {
        let (code, _) = compile_with_script("head -c 8", &vec![0; 4 << 20], false);
        assert!(code.unwrap_err().to_string().contains("cannot send the module"));
    }

    #[test]
    fn a_module_may_have_exactly_the_maximum_size() {
        assert!(check_size(MAX_MODULE_SIZE).is_ok());
        assert!(check_size(MAX_MODULE_SIZE + 1).unwrap_err().to_string().contains("512 MiB"));
    }
}
