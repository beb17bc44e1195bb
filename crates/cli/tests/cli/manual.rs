//! The completions and man pages, and the agreement of the pages in `docs/` with the code.

use crate::{temp_dir_with, wasmlsm};

#[test]
fn each_command_has_completions_and_a_man_page() {
    let files = temp_dir_with(&[]);
    for shell in ["bash", "zsh", "fish"] {
        assert!(wasmlsm(files.path(), &["completions", shell]).ok().contains("max-rules"));
    }
    wasmlsm(files.path(), &["man", "pages"]).ok();
    let page = std::fs::read_to_string(files.path().join("pages/wasmlsm-policy-add.1")).unwrap();
    assert!(
        page.contains(".SH SYNOPSIS")
            && wasmlsm(files.path(), &["man"]).ok().contains(r"wasmlsm\-learn(1)")
    );
}

#[test]
fn each_test_that_the_security_page_names_exists() {
    let mut grep = std::process::Command::new("grep");
    grep.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."));
    let found = grep.args(["-rh", "fn ", "test/e2e/tests", "crates"]).output().unwrap();
    let functions = String::from_utf8(found.stdout).unwrap();
    let quoted = include_str!("../../../../docs/security.md").split('`').skip(1).step_by(2);
    let names: Vec<_> = quoted.filter(|text| text.matches('_').count() > 2).collect();
    assert!(names.len() > 30);
    for name in names {
        assert!(functions.contains(&format!("fn {name}(")), "{name}");
    }
}

#[test]
fn the_manual_names_every_command() {
    let help = wasmlsm(temp_dir_with(&[]).path(), &["--help"]).stdout;
    let commands = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .lines()
        .map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|command| *command != "help") {
        assert!(
            include_str!("../../../../docs/commands.md").contains(&format!("`wasmlsm {command}")),
            "{command}"
        );
    }
}
