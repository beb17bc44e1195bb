//! Runs the commands of a page of the manual, and checks the output that the page shows.
//!
//! Every `sh` block is a step, and all steps run in order in one shell. A `text` block is the
//! complete output of the step before it, in which `…` stands for any text. The output of a step
//! without a `text` block is not checked, but its commands must succeed.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::{node, paths};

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
pub fn matches_pattern(pattern: &str, output: &str) -> bool {
    let Some((literal, rest)) = pattern.split_once('…') else { return pattern == output };
    let Some(output) = output.strip_prefix(literal) else { return false };
    let starts_line = literal.is_empty() || literal.ends_with('\n');
    let rest = rest.strip_prefix('\n').filter(|_| starts_line).unwrap_or(rest);
    (0..=output.len()).filter_map(|at| output.get(at..)).any(|tail| matches_pattern(rest, tail))
}

/// Returns a shell in `directory`. Its `PATH` has the programs under test, and then `more_programs`.
pub fn shell(directory: &Path, more_programs: &[PathBuf]) -> Command {
    let mut search_path = paths::search_path();
    for programs in more_programs {
        search_path.extend([":".as_ref(), programs.as_os_str()]);
    }
    let mut shell = Command::new("bash");
    shell.current_dir(directory).env("PATH", search_path).stdin(Stdio::null());
    shell
}

/// Returns a [`shell`] that has componentize-py. A reader installs it with pip, but here it is in a
/// directory of its own.
pub fn python_shell(directory: &Path) -> Command {
    let mut shell = shell(directory, &[paths::tool("python/bin")]);
    shell.env("PYTHONPATH", paths::tool("python"));
    shell
}

/// Runs the steps of `page` in `shell`, and asserts that they succeed, print what the page shows,
/// and leave nothing behind on the node.
pub fn assert_works(page: &str, shell: &mut Command) {
    assert_steps_work(page, shell);
    node::assert_clean();
}

/// Like [`assert_works`], for a node on which other tasks keep running.
pub fn assert_steps_work(page: &str, shell: &mut Command) {
    let steps = parse_steps(page);
    assert!(steps.iter().any(|step| step.expected_output.is_some()));
    node::ensure_ready();

    let mut script = String::from("set -euo pipefail\nexec 2>&1\n");
    for step in &steps {
        script += &format!("{}printf %s '{END_OF_STEP}'\n", step.commands);
    }
    let shell = shell.args(["-c", &script]).output().unwrap();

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
                "{commands}\nThe page shows:\n{expected}\nThe commands printed:\n{output}"
            );
        }
    }
}
