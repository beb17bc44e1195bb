//! `wasmlsm check` and `wasmlsm explain`, for policy documents and annotations.

use std::process::Command;

use crate::{run, temp_dir_with, wasmlsm};

#[test]
fn check_prints_the_rule_counts_of_a_valid_document_or_annotations() {
    let files = temp_dir_with(&[(
        "p.toml",
        "[allow]\nfs = ['/a:ro', '/b:rw']\n[deny]\nnet = ['bind any *:*']",
    )]);
    assert_eq!(wasmlsm(files.path(), &["check", "p.toml"]).ok(), "ok: 2 allow and 1 deny rules\n");
    let given =
        ["check", "--annotation", "wasmlsm.io/fs-allow=/a:R;/b:R", "net-allow=bind tcp *:80"];
    assert_eq!(wasmlsm(files.path(), &given).ok(), "ok: 3 allow and 0 deny rules\n");
}

#[test]
fn check_underlines_every_error_in_its_source_line() {
    let files = temp_dir_with(&[("p.yaml", "allow:\n  fs: [\"/a:ro\", \"/b:Wrte\"]\ndney: {}\n")]);
    wasmlsm(files.path(), &["check", "p.yaml"])
        .fails("p.yaml:2:21")
        .fails("2 |   fs: [\"/a:ro\", \"/b:Wrte\"]\n  |                     ^^^^\n")
        .fails("did you mean `write`?")
        .fails("did you mean `deny`?");
    wasmlsm(files.path(), &["check", "-a", "fs-allow=/a:RW"]).fails("1 | /a:RW\n  |    ^^\n");
}

#[test]
fn check_rejects_input_that_is_not_a_policy() {
    let files = temp_dir_with(&[("empty.yaml", ""), ("empty.toml", "")]);
    for (arguments, message) in [
        (&["absent.yaml"][..], "cannot read absent.yaml: No such file"),
        (&["."], "Is a directory"),
        (&["/dev/zero"], "too large"),
        (&["empty.yaml"], "the document is empty"),
        (&["empty.toml"], "the document is empty"),
        (&["-a", "fs-allow"], "write KEY=VALUE"),
        (&["-a", "wasmlsm.oi/fs-allow=/a:R"], "is not an annotation of wasmlsm"),
        (&["-a", "fs-allow=/a:R", "-a", "fs-allow=/b:R"], "given twice"),
    ] {
        wasmlsm(files.path(), &[&["check"], arguments].concat()).fails(message);
    }
}

#[test]
fn explain_shows_the_rights_and_layers_of_each_rule_and_fails_for_one_with_no_layer() {
    let files = temp_dir_with(&[]);
    let explain = |extra_args: &[&str]| {
        wasmlsm(
            files.path(),
            &[&["explain", "-a", "fs-allow=/a:ro", "-a", "bpf=off"], extra_args].concat(),
        )
    };
    let table =
        "KEY       RULE   RIGHTS  ENFORCED BY\nfs-allow  /a:ro  R,RDir  gate, Landlock, mounts\n";
    assert_eq!(explain(&[]).ok(), table);
    assert_eq!(explain(&["--native"]).ok(), table.replace("gate, ", ""));
    let refused = explain(&["-a", "dev-deny=random"]);
    assert!(
        refused
            .fails("`dev-deny=random` cannot be enforced")
            .stdout
            .contains("nothing: the task is refused")
    );
}

#[test]
fn explain_says_what_enforces_a_deny_on_files_that_appear_later() {
    let files = temp_dir_with(&[]);
    let explain = |extra_args: &[&str]| {
        let result = wasmlsm(
            files.path(),
            &[&["explain", "-a", "fs-deny=?/a:*; /b:*; /*.key:*"], extra_args].concat(),
        );
        result
            .ok()
            .lines()
            .filter(|line| line.starts_with("note"))
            .map(String::from)
            .collect::<Vec<_>>()
    };
    let notes = |layer| {
        ["?/a:*", "/*.key:*"].map(|rule| {
            format!(
                "note: `fs-deny={rule}`: on a file that appears after the task has started, {layer}"
            )
        })
    };
    assert_eq!(explain(&[]), notes("only the gate enforces it"));
    assert_eq!(explain(&["--native"]), notes("no layer enforces it, and the task gets a warning"));
}

#[test]
fn explain_without_landlock_fails_unless_the_node_makes_landlock_optional() {
    let files = temp_dir_with(&[
        ("optional.toml", "landlock = 'optional'"),
        ("required.toml", "landlock = 'required'"),
    ]);
    let explain = |config| {
        let mut strace = Command::new("strace");
        strace.args(["-o", "/dev/null", "-e", "inject=landlock_create_ruleset:error=ENOSYS"]);
        strace.args([env!("CARGO_BIN_EXE_wasmlsm"), "explain", "-a", "fs-allow=/a:ro"]);
        run(strace.args(["--config", config]).current_dir(files.path()))
    };
    explain("required.toml").fails("Landlock");
    let result = explain("optional.toml");
    assert!(
        result.ok().contains("  gate, mounts\nnote: this node runs tasks without Landlock"),
        "{result:?}"
    );
}
