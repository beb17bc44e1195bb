//! Makes the spec's seccomp profile mean what it means under runc.

use anyhow::{Context, Result};
use libseccomp::ScmpSyscall;
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction};
use serde_json::Value;

use super::items;

/// In `SCMP_CMP_MASKED_EQ`, runc takes `value` as the mask and `valueTwo` as what must be left.
///
/// libcontainer takes them the other way round. The default profiles' rule against `clone` with a
/// namespace flag would then have the mask 0, and allow everything.
pub(super) fn swap_masks(profile: &mut Value) {
    let Some(rules) = profile.get_mut("syscalls") else { return };
    let conditions =
        items(rules).iter_mut().filter_map(|rule| rule.get_mut("args")).flat_map(items);
    for condition in conditions.filter(|condition| condition["op"] == "SCMP_CMP_MASKED_EQ") {
        let [mask, left] = ["value", "valueTwo"].map(|key| condition[key].as_u64().unwrap_or(0));
        (condition["value"], condition["valueTwo"]) = (left.into(), mask.into());
    }
}

/// The profile as libcontainer must be given it.
pub fn for_libcontainer(profile: &LinuxSeccomp) -> Result<LinuxSeccomp> {
    let mut json = serde_json::to_value(profile)?;
    swap_masks(&mut json);
    Ok(serde_json::from_value(json)?)
}

/// Has each system call that is newer than all those of `profile` fail with `ENOSYS`.
///
/// A C library falls back from a new call to an old one on that error alone, and the profile's
/// author could not know of the new call. Of two filters' errors, the later filter's counts.
pub fn hide_newer_calls(profile: &LinuxSeccomp) -> Result<()> {
    let is_needed = profile.default_action() == LinuxSeccompAction::ScmpActErrno
        && profile.default_errno_ret() != Some(libc::ENOSYS.cast_unsigned());
    let names = profile.syscalls().iter().flatten().flat_map(|rule| rule.names());
    // A name that libseccomp does not know, or that this processor lacks, has no number.
    let numbers =
        names.filter_map(|name| u32::try_from(i32::from(ScmpSyscall::from_name(name).ok()?)).ok());
    let Some(newest) = numbers.max().filter(|_| is_needed) else { return Ok(()) };
    wasmlsm_confine::seccomp::hide_calls_above(newest).context("cannot apply the seccomp profile")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_masked_comparison_has_its_values_swapped() {
        let masked = json!({ "index": 0, "value": 255, "op": "SCMP_CMP_MASKED_EQ" });
        let equal = json!({ "index": 1, "value": 7, "op": "SCMP_CMP_EQ" });
        let mut profile =
            json!({ "syscalls": [{ "names": ["read"] }, { "args": [masked, equal] }] });
        swap_masks(&mut profile);
        let swapped =
            json!({ "index": 0, "value": 0, "valueTwo": 255, "op": "SCMP_CMP_MASKED_EQ" });
        assert_eq!(
            profile["syscalls"],
            json!([{ "names": ["read"] }, { "args": [swapped, equal] }])
        );
    }
}
