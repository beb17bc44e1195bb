//! The hints of `wasmlsm run` work as they are printed.

use std::fs;

use wasmlsm_e2e::Outcome;

use crate::{as_user, home};

/// The text between `start` and the next of `ends` in the stderr of `outcome`.
#[track_caller]
fn printed<'a>(outcome: &'a Outcome, start: &str, ends: &[char]) -> &'a str {
    let (_, rest) = outcome.assert_stderr_has(start).stderr.split_once(start).unwrap();
    rest.split(ends).next().unwrap()
}

#[test]
fn a_hint_works_as_a_flag_and_under_a_document_also_in_that_document() {
    let home = home();
    let read_b = |flags: &str| {
        as_user(&home, &format!("run probe.wasm --mapdir data:/srv {flags} -- read+/srv/b"))
    };
    let audited = read_b("--audit");
    let hint = printed(&audited, "would deny reading /srv/b; allow with ", &['\n']);
    assert_eq!(read_b(&format!("--{hint}")).ok(), "ok 2");

    fs::write(home.path("policy.yaml"), "allow: {fs: '/srv/a:R'}").unwrap();
    let denied = read_b("--policy policy.yaml");
    assert_eq!(denied.ok(), "EACCES");
    let flag = printed(&denied, "as a flag, write ", &['\n']);
    assert_eq!(read_b(&format!("--policy policy.yaml {flag}")).ok(), "ok 2");
    as_user(&home, &format!("policy add policy.yaml {}", printed(&denied, "allow with ", &['\n'])))
        .ok();
    assert_eq!(read_b("--policy policy.yaml").ok(), "ok 2");
}

#[test]
fn a_symlink_that_leads_out_is_named_as_the_guest_sees_it_with_the_directory_to_add() {
    let home = home();
    home.add(&format!("out/c=3 data/link->{}", home.path("out/c").display()));
    let read = |flags: &str| {
        as_user(&home, &format!("run probe.wasm --mapdir data:/srv {flags} -- read+/srv/link"))
    };
    let denied = read("--audit");
    denied.assert_stderr_has("denied following /srv/link; ");
    assert_eq!(
        read(&format!("--audit {}", printed(&denied, "directory with `", &['`']))).ok(),
        "ok 3"
    );
}

#[test]
fn proc_self_in_a_hint_is_the_guests_process_in_the_next_run() {
    let home = home();
    let read = |flags: &str| {
        let work = "read+/proc/self/status read+/proc/self/environ";
        as_user(&home, &format!("run probe.wasm --dir /proc {flags} -- {work}"))
    };
    let denied = read("--name first");
    let hint = printed(&denied, "allow with ", &['\n']);
    assert_eq!(hint, "fs-allow=/proc/self/status:R");
    let allowed = read(&format!("--{hint}"));
    assert!(
        allowed.ok().starts_with("ok Name:") && allowed.ok().ends_with("EACCES"),
        "{allowed:?}"
    );
}
