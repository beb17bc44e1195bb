//! The node's `/`, which is another directory when the installer runs in a pod.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use wasmlsm_policy::printable;
use wildmatch::WildMatch;

use super::change;

/// The PATH that systemd gives a service.
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub struct Root(pub PathBuf);

impl Root {
    /// Where the node's `path` leads. Its symlinks are followed as the node would, never out of the root.
    pub fn at(&self, path: impl AsRef<Path>) -> PathBuf {
        let inside = |path: &Path| self.0.join(path.strip_prefix("/").unwrap_or(path));
        let resolved = wasmlsm_policy::path::resolve(Path::new("/"), path.as_ref(), |step| {
            Ok(inside(step).read_link().ok())
        });
        // For a loop of symlinks, using the path gives the error.
        inside(resolved.as_deref().unwrap_or(path.as_ref()))
    }

    /// The text of the node's file `path`, or `None` if there is none.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        change::read(&self.at(path))
    }

    /// The node's paths that match `pattern`, in order. Only its last part may have wildcards.
    pub fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>> {
        let directory = self.at(pattern.parent().unwrap_or(pattern));
        let names: io::Result<Vec<_>> = match directory.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.and_then(|all| all.map(|entry| Ok(entry?.file_name())).collect()),
        };
        let mut names = names.with_context(|| format!("cannot list {}", directory.display()))?;
        names.retain(|name| matches(pattern, &name.to_string_lossy()));
        names.sort();
        Ok(names.into_iter().map(|name| pattern.with_file_name(name)).collect())
    }

    /// The node's path of the program `name`.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let inherited = std::env::var_os("PATH").filter(|_| self.is_current());
        let directories = inherited
            .iter()
            .flat_map(std::env::split_paths)
            .chain(std::env::split_paths(SERVICE_PATH));
        let mut paths = directories.map(|directory| directory.join(name));
        paths.find(|path| path.is_absolute() && self.at(path).is_file())
    }

    /// Runs the node's `program` in this root, and returns its stdout.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> Result<String> {
        let mut command =
            Command::new(if self.is_current() { program } else { Path::new("chroot") });
        if !self.is_current() {
            command.arg(&self.0).arg(program);
        }
        let line = format!("`{} {}`", program.display(), arguments.join(" "));
        let output = command.args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {line}"))?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let last = stderr.lines().rfind(|line| !line.trim().is_empty());
            bail!("{line} failed ({})", last.map_or_else(|| output.status.to_string(), printable));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn is_current(&self) -> bool {
        self.0 == Path::new("/")
    }
}

/// Whether the last part of `pattern` matches `name`.
pub fn matches(pattern: &Path, name: &str) -> bool {
    pattern.file_name().is_some_and(|last| WildMatch::new(&last.to_string_lossy()).matches(name))
}
