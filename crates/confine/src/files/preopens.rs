//! The preopens that a Wasm guest gets besides its root and its volumes.

use std::path::Path;

use wasmlsm_policy::rule::FileRule;
use wasmlsm_policy::{Policy, Preopen, path};

use super::grants::standard_stream;
use super::tree::FileTree;

/// The preopen named `.`, to which wasi-libc sends relative paths. There is none if `cwd` is `/`,
/// or if it is not a directory inside `preopens`.
pub(super) fn working_directory(preopens: &[Preopen], cwd: &Path) -> Option<Preopen> {
    let cwd = Some(path::absolute(Path::new("/"), cwd)).filter(|cwd| cwd.parent().is_some())?;
    let containing = preopens.iter().filter(|preopen| cwd.starts_with(preopen.name()));
    let preopen = containing.max_by_key(|preopen| preopen.name().len())?;
    let path = preopen.path().join(cwd.strip_prefix(preopen.name()).ok()?).canonicalize().ok()?;
    let containing = preopens.iter().filter(|preopen| path.starts_with(preopen.path()));
    let preopen = containing.max_by_key(|preopen| preopen.path().as_os_str().len())?;
    let directory = path.is_dir().then(|| Preopen::new(Path::new("."), &path))?;
    Some(if preopen.is_read_only() { directory.read_only() } else { directory })
}

/// Outside a container, the preopen of `/dev` that a rule for a device or a standard stream needs.
/// There is none if `preopens` already give the guest a `/dev`.
pub(super) fn devices(tree: &FileTree, policy: &Policy, preopens: &[Preopen]) -> Option<Preopen> {
    let dev = Path::new("/dev");
    let names_device = |rule: &FileRule| {
        let path = rule.path.absolute(&tree.layout.cwd);
        standard_stream(tree, rule).is_some() || (path.parent() == Some(dev) && !path.is_dir())
    };
    let has_dev = |preopen: &Preopen| {
        Path::new(preopen.name()) == dev || (preopen.name() == "/" && preopen.path() == "/")
    };
    let is_needed = policy.file_grants().any(|(_, rule)| names_device(rule));
    (is_needed && !preopens.iter().any(has_dev)).then(|| Preopen::new(dev, dev))
}
