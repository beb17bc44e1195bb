//! The directories of the MicroK8s snap, and the variables that refer to them in its templates.

/// The snap's read-only files, `$SNAP`.
pub const SNAP: &str = "/snap/microk8s/current";
/// The snap's writable files, `$SNAP_DATA`.
pub const SNAP_DATA: &str = "/var/snap/microk8s/current";

/// Replaces `${SNAP}` and `${SNAP_DATA}` in `text`, and leaves other variables as they are.
pub fn expand_variables(text: &str) -> String {
    text.replace("${SNAP}", SNAP).replace("${SNAP_DATA}", SNAP_DATA)
}
