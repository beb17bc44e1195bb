//! Runs the commands of `docs/tutorial.md`, and checks the output that the page shows.
//!
//! Every `sh` block is a step, and all steps run in order in one shell. A `text` block is the
//! complete output of the step before it, in which `…` stands for any text. The output of a step
//! without a `text` block is not checked, but its commands must succeed.

use std::process::{Command, Stdio};

use wasmlsm_e2e::{node, paths};

const TUTORIAL: &str = include_str!("../../../docs/tutorial.md");
/// The line that the shell prints after each step, so that the steps' outputs can be told apart.
const END_OF_STEP: &str = "--- end of step ---\n";

struct Step<'a> {
    commands: &'a str,
    expected_output: Option<&'a str>,
}

fn parse_steps(page: &str) -> Vec<Step<'_>> {
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n') {
            Some(("sh", commands)) => steps.push(Step { commands, expected_output: None }),
            Some(("text", output)) => {
                let step = steps.last_mut().expect("an output block follows a block of commands");
                assert!(step.expected_output.replace(output).is_none(), "a step has two outputs");
            }
            _ => {
                panic!("this block is neither `sh` nor `text`, so nothing would check it:\n{block}")
            }
        }
    }
    steps
}

/// Whether `output` equals `pattern`, in which `…` stands for any text. A line that has only `…`
/// also stands for no line at all.
fn matches_pattern(pattern: &str, output: &str) -> bool {
    let Some((literal, rest)) = pattern.split_once('…') else { return pattern == output };
    let Some(output) = output.strip_prefix(literal) else { return false };
    let starts_line = literal.is_empty() || literal.ends_with('\n');
    let rest = rest.strip_prefix('\n').filter(|_| starts_line).unwrap_or(rest);
    (0..=output.len()).filter_map(|at| output.get(at..)).any(|tail| matches_pattern(rest, tail))
}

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
    let steps = parse_steps(TUTORIAL);
    assert!(steps.iter().any(|step| step.expected_output.is_some()));
    node::ensure_ready();

    // The reader has installed componentize-py with pip. Here it is in a directory of its own.
    let python_packages = paths::tool("python");
    let mut search_path = paths::search_path();
    search_path.push(":");
    search_path.push(python_packages.join("bin"));

    let mut script = String::from("set -euo pipefail\nexec 2>&1\n");
    for step in &steps {
        script += &format!("{}printf %s '{END_OF_STEP}'\n", step.commands);
    }
    let directory = tempfile::tempdir().unwrap();
    let shell = Command::new("bash")
        .args(["-c", &script])
        .current_dir(&directory)
        .env("PATH", search_path)
        .env("PYTHONPATH", python_packages)
        .stdin(Stdio::null())
        .output()
        .unwrap();

    let transcript = String::from_utf8_lossy(&shell.stdout);
    let outputs: Vec<_> = transcript.split(END_OF_STEP).collect();
    for (index, (Step { commands, expected_output }, output)) in
        steps.iter().zip(&outputs).enumerate()
    {
        let has_finished = index + 1 < outputs.len();
        assert!(has_finished, "this step failed ({}):\n{commands}\n{output}", shell.status);
        if let Some(expected) = expected_output {
            assert!(
                matches_pattern(expected, output),
                "{commands}\nThe tutorial shows:\n{expected}\nThe commands printed:\n{output}"
            );
        }
    }
    node::assert_clean();
}
