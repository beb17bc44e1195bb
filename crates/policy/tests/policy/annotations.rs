//! Parsing a task's annotations into a policy.

use wasmlsm_policy::{LogMode, Policy};

use crate::{assert_refused, policy, texts};

#[test]
fn annotations_of_other_programs_allow_nothing() {
    let foreign = [("example.org/fs-allow", "/:*"), ("fs-allow", "/:*")];
    assert_eq!(Policy::from_annotations(foreign, None), Ok(Policy::default()));
}

#[test]
fn rules_from_every_key_add_up() {
    let inline = "policy-inline={allow: {fs: ['/b:R']}, deny: {net: 'connect tcp *:25'}}";
    let merged = policy(&["fs-allow=/a:R", inline, "policy=container", "log=Node"]).unwrap();
    assert_eq!(texts(&merged.allow.fs), ["/:*", "/b:R", "/a:R"]);
    assert_eq!(texts(&merged.deny.net), ["connect tcp *:25"]);
    assert_eq!(merged.log, LogMode::Node);
}

#[test]
fn unknown_keys_and_wrong_values_are_refused() {
    for (annotation, expected) in [
        ("fs-alow=/a:R", "unknown key `wasmlsm.io/fs-alow`; did you mean `fs-allow`?"),
        ("fs-review=/a*", "is not the mount point of a volume"),
        ("mode=permissive", "unknown value `permissive`"),
        ("http-reuse=many", "is not a number of requests"),
        ("policy-inline=taint: {dev: []}", "unknown key `dev`"),
        ("policy=../x.yaml", "is not the name of a policy"),
        ("log=stdout", "unknown value `stdout`"),
    ] {
        assert_refused(policy(&[annotation]), expected);
    }
    assert!(policy(&["mode=enforce", "policy=none"]).is_ok());
}

#[test]
fn an_allow_rule_that_looks_like_an_exception_is_refused_with_the_deny_rule_to_write() {
    for (rules, deny) in [
        ("/data:rw;/data/conf:ro", "`fs-deny=/data/conf:write`"),
        ("/data/conf/:ro;/data:rw", "`fs-deny=/data/conf/:write`"),
        ("/data:rw;/data:ro", "`fs-deny=/data:write`"),
        ("/data:rw;/data/in:rw,-D", "`fs-deny=/data/in:D`"),
        ("/data:rw;/data/*.conf:R", "`fs-deny=/data/*.conf:write`"),
        ("/*/**/x:rw;/a/b/c/x/y:R", "`fs-deny=/a/b/c/x/y:write`"),
        ("/work:rw;conf:ro", "`fs-deny=conf:write`"),
    ] {
        assert_refused(policy(&[&format!("fs-allow={rules}")]), deny);
    }
}

#[test]
fn nested_allow_rules_that_are_not_misleading_are_accepted() {
    for rules in [
        "/data:ro;/data/out:rw",
        "/data:write;/data/a:R",
        "/data:read;/data/a:R",
        "/data:rw;/database:ro",
        "/data:R;/data:rw",
        "/data/*.log:rw;/data/*:R",
        "/data/**:rw;/data:ro",
        "/:*;/proc/cpuinfo:R",
    ] {
        assert!(policy(&[&format!("fs-allow={rules}")]).is_ok(), "{rules}");
    }
    assert!(policy(&["policy=container", "fs-allow=/data:ro"]).is_ok());
}

#[test]
fn terminal_escape_sequences_in_an_error_are_escaped() {
    let message = policy(&["fs-allow=/a:\u{1b}[2J"]).unwrap_err();
    assert!(message.contains(r"\u001b[2J") && !message.contains('\u{1b}'), "{message}");
}
