//! The regular expressions with which the API server refuses a malformed rule.
//!
//! They catch the common mistakes, and are short enough to read in an error message. The parser has
//! the last word, and reports its errors in the resource's status.

use wasmlsm_policy::Capabilities;
use wasmlsm_policy::rule::FileRule;

pub const POLICY_NAME: &str = "^[A-Za-z0-9][A-Za-z0-9._-]{0,62}$";
pub const NETWORK_RULE: &str =
    r"(?i)^[\s;]*((connect|bind)\s+(tcp|udp|any)\s[^;]+:[-*0-9\s]+([;\r\n][\s;]*|$))*$";
pub const DEVICE_RULE: &str = r"(?i)^[\s;]*((null|random|terminal|c|b)([\s;]|$)|$)";
pub const IPC_RULE: &str = r"(?i)^[\s;]*((unix|signal|sysv|mq|ptrace|all)([\s;]|$)|$)";

/// Matches text that ends in a colon and known flags.
pub fn file_rule() -> String {
    let flags = Vec::from_iter(FileRule::flag_names().map(|name| name.replace('*', r"\*")));
    format!(r"(?i)(^|:[\s,]*(-?\s*({})([\s,;]+|$))+)[\s;]*$", flags.join("|"))
}

/// Matches the name of a capability, with or without `CAP_`.
pub fn capability() -> String {
    format!(r"(?i)^\s*(CAP_)?({})\s*$", Capabilities(u64::MAX).names().join("|"))
}
