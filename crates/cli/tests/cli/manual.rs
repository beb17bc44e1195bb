use crate::{folder, wasmlsm};

#[test]
fn each_command_has_completions_and_a_man_page() {
    let files = folder(&[]);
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
fn the_manual_names_every_command() {
    let help = wasmlsm(folder(&[]).path(), &["--help"]).stdout;
    let commands = help
        .split("Commands:\n")
        .nth(1)
        .unwrap()
        .lines()
        .map_while(|line| line.split_whitespace().next());
    for command in commands.filter(|own| *own != "help") {
        assert!(
            include_str!("../../../../docs/commands.md").contains(&format!("`wasmlsm {command}")),
            "{command}"
        );
    }
}
