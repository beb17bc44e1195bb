//! The names by which containerd and its clients know the runtime.

/// The file name of the shim binary.
pub const SHIM: &str = "containerd-shim-wasmlsm-v1";
/// The runtime type, from which containerd derives the name of the shim binary.
pub const RUNTIME: &str = "io.containerd.wasmlsm.v1";
/// The short name that `wasmlsm install` configures: the CRI's runtime handler and Docker's runtime.
pub const HANDLER: &str = "wasmlsm";
/// The annotation from which containerd takes the name of an imported image.
pub const IMAGE_NAME_ANNOTATION: &str = "io.containerd.image.name";
