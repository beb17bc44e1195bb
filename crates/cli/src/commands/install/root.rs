//! Access to the node's files and programs. When the installer runs in a pod, the node's `/` is
//! mounted at another directory.

use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use wasmlsm_policy::printable;
use wildmatch::WildMatch;

use super::change;

/// The PATH that systemd gives a service.
const SERVICE_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The directory at which this process sees the node's `/`.
pub struct Root(pub PathBuf);

impl Root {
    /// Translates the node's `path` to a path for this process. Symlinks are resolved as on the
    /// node, so they never lead out of the root.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        let inside = |path: &Path| self.0.join(path.strip_prefix("/").unwrap_or(path));
        let resolved = wasmlsm_policy::path::resolve(Path::new("/"), path.as_ref(), |step| {
            Ok(inside(step).read_link().ok())
        });
        // A symlink loop leaves the path unresolved, and the caller gets the error when it uses it.
        inside(resolved.as_deref().unwrap_or(path.as_ref()))
    }

    /// Reads the node's file `path`. Returns `None` if the file does not exist.
    pub fn read(&self, path: impl AsRef<Path>) -> Result<Option<String>> {
        change::read(&self.resolve(path))
    }

    /// Returns the node's paths that match `pattern`, sorted. Only the last component of the
    /// pattern may have wildcards.
    pub fn glob(&self, pattern: &Path) -> Result<Vec<PathBuf>> {
        let directory = self.resolve(pattern.parent().unwrap_or(pattern));
        let names: io::Result<Vec<_>> = match directory.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => {
                entries.and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
            }
        };
        let mut names = names.with_context(|| format!("cannot list {}", directory.display()))?;
        names.retain(|name| matches_file_name(pattern, &name.to_string_lossy()));
        names.sort();
        Ok(names.into_iter().map(|name| pattern.with_file_name(name)).collect())
    }

    /// Searches the PATH for the program `name`, and returns its path on the node.
    pub fn find_program(&self, name: &str) -> Option<PathBuf> {
        let inherited = std::env::var_os("PATH").filter(|_| self.is_process_root());
        let directories = inherited
            .iter()
            .flat_map(std::env::split_paths)
            .chain(std::env::split_paths(SERVICE_PATH));
        let mut paths = directories.map(|directory| directory.join(name));
        paths.find(|path| path.is_absolute() && self.resolve(path).is_file())
    }

    /// Runs the node's `program`, under `chroot` unless the root is `/`, and returns its stdout.
    pub fn run(&self, program: &Path, arguments: &[&str]) -> Result<String> {
        let mut command =
            Command::new(if self.is_process_root() { program } else { Path::new("chroot") });
        if !self.is_process_root() {
            command.arg(&self.0).arg(program);
        }
        let command_line = format!("`{} {}`", program.display(), arguments.join(" "));
        let output = command.args(arguments).stdin(Stdio::null()).output();
        let output = output.with_context(|| format!("cannot run {command_line}"))?;
        if !output.status.success() {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let last = stderr.lines().rfind(|line| !line.trim().is_empty());
            bail!(
                "{command_line} failed ({})",
                last.map_or_else(|| output.status.to_string(), printable)
            );
        }
        Ok(String::from_utf8_lossy(&output.stdout).into())
    }

    fn is_process_root(&self) -> bool {
        self.0 == Path::new("/")
    }
}

/// Returns whether the last component of `pattern` matches `name`.
pub fn matches_file_name(pattern: &Path, name: &str) -> bool {
    pattern.file_name().is_some_and(|last| WildMatch::new(&last.to_string_lossy()).matches(name))
}
