//! Gives the spec's seccomp profile the meaning that it has under runc.

use anyhow::Result;
use libseccomp::ScmpSyscall;
use oci_spec::runtime::{LinuxSeccomp, LinuxSeccompAction};
use serde_json::Value;

use crate::sys::json::items;

/// Swaps the two operands of each `SCMP_CMP_MASKED_EQ` condition.
///
/// runc takes `value` as the mask and `valueTwo` as the expected result, and libcontainer takes
/// them the other way round. Without the swap, the default profiles' rule against `clone` with a
/// namespace flag would have the mask 0 and allow everything.
pub fn swap_masks(profile: &mut Value) {
    let Some(rules) = profile.get_mut("syscalls") else { return };
    let conditions =
        items(rules).iter_mut().filter_map(|rule| rule.get_mut("args")).flat_map(items);
    for condition in conditions.filter(|condition| condition["op"] == "SCMP_CMP_MASKED_EQ") {
        let [mask, expected] =
            ["value", "valueTwo"].map(|key| condition[key].as_u64().unwrap_or(0));
        (condition["value"], condition["valueTwo"]) = (expected.into(), mask.into());
    }
}

/// Returns `profile` in the form that libcontainer must be given.
pub fn for_libcontainer(profile: &LinuxSeccomp) -> Result<LinuxSeccomp> {
    let mut json = serde_json::to_value(profile)?;
    swap_masks(&mut json);
    Ok(serde_json::from_value(json)?)
}

/// Returns the number of the newest system call in `profile`, if later ones must fail with `ENOSYS`.
///
/// The profile's author could not know of a later call, and a C library falls back to an older call
/// only on that error.
pub fn newest_known_syscall(profile: &LinuxSeccomp) -> Option<u32> {
    let is_needed = profile.default_action() == LinuxSeccompAction::ScmpActErrno
        && profile.default_errno_ret() != Some(libc::ENOSYS.cast_unsigned());
    let names = profile.syscalls().iter().flatten().flat_map(|rule| rule.names());
    // A name has no number if libseccomp does not know it or this architecture lacks the call.
    let numbers =
        names.filter_map(|name| u32::try_from(i32::from(ScmpSyscall::from_name(name).ok()?)).ok());
    numbers.max().filter(|_| is_needed)
}

/// Whether `profile` either allows each call or fails it, so that it is safe to try any.
pub fn only_fails_calls(profile: &LinuxSeccomp) -> bool {
    use LinuxSeccompAction::{ScmpActAllow, ScmpActErrno, ScmpActLog};
    actions(profile).all(|action| matches!(action, ScmpActAllow | ScmpActErrno | ScmpActLog))
}

fn actions(profile: &LinuxSeccomp) -> impl Iterator<Item = LinuxSeccompAction> {
    let of_rules = profile.syscalls().iter().flatten().map(|rule| rule.action());
    of_rules.chain([profile.default_action()])
}

/// Whether `profile` leaves some call to a tracer or to a listener of its own.
///
/// A notification of a later filter takes precedence over both, so a call that the shim lets
/// continue would reach neither.
pub fn delegates_calls(profile: &LinuxSeccomp) -> bool {
    actions(profile).any(|action| {
        matches!(action, LinuxSeccompAction::ScmpActTrace | LinuxSeccompAction::ScmpActNotify)
    })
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

    #[test]
    fn newer_calls_are_hidden_only_where_the_profile_would_give_another_error() {
        let newest = |action: &str, errno: i32| {
            let rule =
                json!({ "names": ["read", "openat2", "unknown"], "action": "SCMP_ACT_ALLOW" });
            let profile =
                json!({ "defaultAction": action, "defaultErrnoRet": errno, "syscalls": [rule] });
            newest_known_syscall(&serde_json::from_value(profile).unwrap()).map(i64::from)
        };
        assert_eq!(newest("SCMP_ACT_ERRNO", libc::EPERM), Some(libc::SYS_openat2));
        assert_eq!(newest("SCMP_ACT_ERRNO", libc::ENOSYS), None);
        assert_eq!(newest("SCMP_ACT_ALLOW", libc::EPERM), None);
    }
}
