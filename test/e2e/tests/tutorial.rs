//! Runs the commands of `docs/tutorial.md`, and checks the output that the page shows.

use wasmlsm_e2e::walkthrough::{assert_works, matches_pattern, python_shell};

#[test]
fn only_an_ellipsis_stands_for_other_output() {
    assert!(matches_pattern("a\n…\nb\n", "a\nb\n"));
    assert!(matches_pattern("a\n…\n… b\n", "a\nx\ny\n12:00 b\n"));
    assert!(!matches_pattern("a\n…\nb\n", "b\na\n"));
    assert!(!matches_pattern("denied\n", "secret\ndenied\n"));
    assert!(!matches_pattern("…\ndenied\n", "denied\nsecret\n"));
}

#[test]
fn the_commands_of_the_tutorial_print_what_it_shows() {
    let directory = tempfile::tempdir().unwrap();
    assert_works(include_str!("../../../docs/tutorial.md"), &mut python_shell(directory.path()));
}
