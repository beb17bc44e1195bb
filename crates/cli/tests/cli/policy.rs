//! `wasmlsm policy add`, `remove` and `diff`.

use crate::{temp_dir_with, wasmlsm};

#[test]
fn add_and_remove_edit_rights_by_pattern_and_keep_comments() {
    let files = temp_dir_with(&[(
        "p.yaml",
        "# For the site.\nallow:\n  fs:\n    - /srv/a.log:R,W # rotated\n    - /srv/b.log:W\n    - /srv/index:R\n",
    )]);
    let edit = |arguments: &[&str]| wasmlsm(files.path(), &[&["policy"], arguments].concat());
    assert_eq!(
        edit(&["remove", "p.yaml", "/srv/*.log:W"]).ok(),
        "- allow.fs: /srv/a.log:W\n- allow.fs: /srv/b.log:W\n"
    );
    edit(&[
        "add",
        "p.yaml",
        "fs-allow=/srv/index:W",
        "net-allow=connect tcp *:443",
        "startup.fs=/key:R",
    ])
    .ok();
    let text = std::fs::read_to_string(files.path().join("p.yaml")).unwrap();
    for part in [
        "# For the site.",
        "# rotated",
        "/srv/a.log:R",
        "/srv/index:R,W",
        "connect tcp *:443",
        "startup:",
    ] {
        assert!(text.contains(part) && !text.contains("b.log"), "{part} in {text}");
    }
    assert!(edit(&["add", "p.yaml", "/srv/index:R"]).ok().contains("already has those rules"));
}

#[test]
fn an_invalid_or_ineffective_edit_leaves_the_file_unchanged() {
    let text = "[allow]\nfs = ['/srv:rw']\n";
    let files = temp_dir_with(&[("p.toml", text)]);
    for (action, rules, message) in [
        ("remove", "/srv/a:W", "a wider rule still covers"),
        ("remove", "/other:R", "no rule has"),
        ("add", "/a:Q", "unknown flag `Q`"),
        ("add", "fs-alow=/a:R", "is not a key for rules"),
    ] {
        wasmlsm(files.path(), &["policy", action, "p.toml", "/srv:MSock", rules]).fails(message);
        assert_eq!(std::fs::read_to_string(files.path().join("p.toml")).unwrap(), text);
    }
}

#[test]
fn diff_compares_rights_regardless_of_how_they_are_written() {
    let files = temp_dir_with(&[
        ("old.yaml", "allow: {fs: ['/a:ro', '/b/x:R'], net: 'connect tcp 10.0.0.1:80'}"),
        (
            "same.toml",
            "allow.fs = ['/b/x:R', '/a:RDir', '/a/:R']\nallow.net = 'CONNECT tcp 10.0.0.1/32:80'",
        ),
        (
            "new.json",
            r#"{"allow": {"fs": ["/a:R", "/b:R"], "net": ["connect tcp 10.0.0.0/8:80"]}}"#,
        ),
    ]);
    let diff = |new| wasmlsm(files.path(), &["policy", "diff", "--exit-code", "old.yaml", new]);
    assert_eq!(diff("same.toml").ok(), "");
    assert_eq!(
        diff("new.json").fails("").stdout,
        "- allow.fs: /a:RDir\n+ allow.fs: /b:R\n+ allow.net: connect tcp 10.0.0.0/8:80\n"
    );
}

#[test]
fn remove_warns_about_remaining_rules_that_overlap_the_removed_rights() {
    let text = "allow: {fs: ['/d/a*:R', '/d/b.key:R', '/e:R'], net: ['connect tcp *:443', 'connect tcp 10.0.0.1:400-500', 'bind tcp *:443']}";
    let files = temp_dir_with(&[("p.yaml", text)]);
    let arguments = ["policy", "remove", "p.yaml", "/d/*.key:R", "net-allow=connect tcp *:443"];
    let removed = wasmlsm(files.path(), &arguments);
    removed.ok();
    let named = Vec::from_iter(removed.stderr.lines().filter_map(|line| line.split('`').nth(1)));
    assert_eq!(named, ["/d/a*:R", "connect tcp 10.0.0.1:400-500"]);
}
