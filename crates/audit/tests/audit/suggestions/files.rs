//! Suggested file rules, on a model of a container that has the same files at each start.

use std::path::{Path, PathBuf};

use proptest::prelude::*;
use wasmlsm_audit::{DescribeDecision, Event, FileHistory};
use wasmlsm_policy::evaluator::Evaluator;
use wasmlsm_policy::rule::{FileRule, RulePath};
use wasmlsm_policy::{
    Acceptance, AuditContext, CeilingFiles, FileAccess, FileKind, FileOp, HintContext,
    KernelSupport, NodeSupport, Rights, When, Workload,
};

use super::{Node, cases, nodes, printed_rule};

const DIRECTORIES: [&str; 6] = ["/d", "/d/a", "/d/a/b", "/d/ x;*:R,\"\n", "/e", "/read-only"];
const FILE_NAME: &str = "f?, allow with g";
const MOUNTS: [(&str, bool); 3] = [("/", true), ("/e", true), ("/read-only", false)];
const FLAGS: &str = r"R|W|R,W|ro|rw|read|MReg|MReg,W|MDir|D|Refer|R,W,-Trunc|rw,-Trunc";

/// A short program that works in one or two of the directories.
#[derive(Debug, Clone, Copy)]
enum Program {
    Use(&'static str, Rights),
    List(&'static str),
    Remove(&'static str),
    Touch(&'static str),
    WriteAndReadBack(&'static str),
    WorkInNewDirectory(&'static str),
    Move(&'static str, &'static str),
    Publish(&'static str, &'static str),
}

impl Program {
    /// Performs the operations until `perform` returns false.
    fn run(self, mut perform: impl FnMut(FileOp<'_>) -> bool) -> bool {
        let file = |directory: &str| Path::new(directory).join(FILE_NAME);
        let new = |directory: &str| Path::new(directory).join("new");
        let kind = FileKind::Regular;
        let rights = Rights::WRITE;
        match self {
            Self::Use(at, rights) => perform(FileOp::Use { path: &file(at), rights }),
            Self::List(at) => perform(FileOp::Use { path: at.as_ref(), rights: Rights::LIST }),
            Self::Remove(at) => perform(FileOp::Remove { path: &file(at), kind }),
            Self::Touch(at) => perform(FileOp::SetTimes { path: &file(at), kind }),
            Self::WriteAndReadBack(at) => {
                perform(FileOp::Create { path: &new(at), kind, rights })
                    && perform(FileOp::Use { path: &new(at), rights: Rights::READ })
            }
            Self::WorkInNewDirectory(at) => {
                let path = &Path::new(at).join("job");
                perform(FileOp::Create { path, kind: FileKind::Dir, rights: Rights::empty() })
                    && perform(FileOp::Create { path: &path.join("part"), kind, rights })
                    && perform(FileOp::Use { path, rights: Rights::LIST })
            }
            Self::Move(from, to) => {
                perform(FileOp::Rename { from: &file(from), to: &new(to), kind, replaces: None })
            }
            Self::Publish(from, to) => {
                let (from, to) = (&Path::new(from).join("tmp"), &new(to));
                perform(FileOp::Create { path: from, kind, rights })
                    && perform(FileOp::Rename { from, to, kind, replaces: None })
            }
        }
    }
}

fn programs() -> impl Strategy<Value = Program> {
    let at = || prop::sample::select(&DIRECTORIES[..]);
    let rights = [Rights::READ, Rights::WRITE, Rights::W, Rights::READ | Rights::EXECUTE];
    prop_oneof![
        (at(), prop::sample::select(rights.to_vec()))
            .prop_map(|(at, rights)| Program::Use(at, rights)),
        at().prop_map(Program::List),
        at().prop_map(Program::Remove),
        at().prop_map(Program::Touch),
        at().prop_map(Program::WriteAndReadBack),
        at().prop_map(Program::WorkInNewDirectory),
        (at(), at()).prop_map(|(from, to)| Program::Move(from, to)),
        (at(), at()).prop_map(|(from, to)| Program::Publish(from, to)),
    ]
}

fn rules() -> impl Strategy<Value = String> {
    (prop::sample::select(&DIRECTORIES[..]), any::<bool>(), FLAGS).prop_map(
        |(at, is_file, flags)| {
            let path = if is_file { Path::new(at).join(FILE_NAME) } else { at.into() };
            format!("{}:{flags}", RulePath::of(&path))
        },
    )
}

/// The kind of file that is at `path` when a task starts.
fn kind_at_start(path: &Path) -> Option<FileKind> {
    let is_directory = |path: &Path| path == "/" || DIRECTORIES.iter().any(|known| path == *known);
    let is_file = path.ends_with(FILE_NAME) && path.parent().is_some_and(is_directory);
    if is_directory(path) { Some(FileKind::Dir) } else { is_file.then_some(FileKind::Regular) }
}

/// Does what Create does with the file rules, and returns the task's evaluator.
fn create(node: &Node, annotations: &[String]) -> Result<Evaluator, String> {
    let plan = node.plan(annotations)?;
    let resolve = |rule: &FileRule| -> Result<(PathBuf, FileKind), String> {
        let kind = kind_at_start(rule.path.as_path()).ok_or(format!("`{rule}` names no file"))?;
        let is_misplaced = kind != FileKind::Dir && rule.directory_only_flag().is_some();
        if is_misplaced {
            Err(format!("`{rule}` is no directory"))
        } else {
            Ok((rule.path.as_path().into(), kind))
        }
    };
    let ceilings = Vec::from_iter(plan.policy().ceilings.iter().map(|ceiling| {
        let mut access = FileAccess::default();
        for rule in &ceiling.policy.allow.fs {
            resolve(rule).iter().for_each(|(path, kind)| access.allow(path, *kind, rule.rights()));
        }
        CeilingFiles { as_written: access.clone(), resolved: access, symlinked: Vec::new() }
    }));
    let mut access = FileAccess::default();
    for rule in &plan.policy().allow.fs {
        let (path, kind) = resolve(rule)?;
        let rights = rule.rights() & kind.rights();
        if ceilings.iter().any(|ceiling| !ceiling.max_rights(&path, &path).contains(rights)) {
            return Err(format!("`{rule}` is above the ceiling"));
        }
        access.allow_when(&path, kind, rights, When::Always, &format!("fs-allow={rule}"));
    }
    for rule in &plan.policy().deny.fs {
        access.deny(&resolve(rule)?.0, rule.rights(), format!("`fs-deny={rule}`"));
    }
    let hints = HintContext {
        mounts: MOUNTS.map(|(point, is_writable)| (point.into(), is_writable)).into(),
        ..HintContext::new(&plan, Acceptance::new(&plan, ceilings), "/".as_ref())
    };
    Ok(Evaluator::new(plan.policy(), access, AuditContext { hints, ..AuditContext::default() }))
}

/// Runs each program until it is denied something, and returns its number of allowed operations
/// and its denial. As in the shim, a native program's allowed operations are not seen.
fn run(node: &Node, evaluator: &Evaluator, programs: &[Program]) -> Vec<(usize, Option<Event>)> {
    let is_native = node.workload == Workload::Native;
    let history = if is_native { FileHistory::incomplete() } else { FileHistory::default() };
    let run_one = |program: &Program| {
        let (mut allowed, mut denial) = (0, None);
        program.run(|operation| {
            let decision = evaluator.evaluate_file(operation, &|_| true);
            let event = evaluator.file_event_after(&history, operation, &decision, &|_| true);
            denial = Some(event).filter(Event::is_denial);
            allowed += usize::from(denial.is_none());
            if denial.is_none() && !is_native {
                history.note_allowed(operation);
            }
            denial.is_none()
        });
        (allowed, denial)
    };
    programs.iter().map(run_one).collect()
}

proptest! {
    #![proptest_config(cases(1000))]

    #[test]
    fn suggested_file_rules_are_accepted_together_and_each_allows_its_operation(
        node in nodes(prop::collection::vec(rules(), 1..4).prop_map(|rules| format!("allow: {{fs: {rules:?}}}"))),
        allows in prop::collection::vec(rules(), 0..4),
        deny in prop::option::weighted(0.2, ("/d/a|/d/a/b", r"\*|write")),
        programs in prop::collection::vec(programs(), 1..4),
    ) {
        let mut annotations = Vec::from_iter(deny.map(|(path, flags)| format!("fs-deny={path}:{flags}")));
        for rule in allows {
            annotations.push(format!("fs-allow={rule}"));
            annotations.truncate(annotations.len() - usize::from(create(&node, &annotations).is_err()));
        }
        // Each round starts the task anew, with all the rules that the previous one suggested.
        for _ in 0..3 {
            let Ok(evaluator) = create(&node, &annotations) else { break };
            let (outcomes, before) = (run(&node, &evaluator, &programs), annotations.clone());
            for (index, (allowed, denial)) in outcomes.into_iter().enumerate() {
                let Some((rule, denial)) = denial.and_then(|denial| Some((printed_rule(&denial)?, denial))) else { continue };
                let next = create(&node, &[before.clone(), vec![rule.clone()]].concat());
                prop_assert!(next.is_ok(), "{}: {:?}", denial, next.err());
                let (next_allowed, next_denial) = run(&node, &next.unwrap(), &programs).remove(index);
                prop_assert!(next_allowed > allowed, "{} under {:?}, and then {:?}", denial, before, next_denial);
                // A rule that says that it conflicts with another is tried only alone.
                annotations.extend((!denial.to_string().contains("remove any rule")).then_some(rule));
            }
            prop_assert_eq!(create(&node, &annotations).err(), None, "{:?}", annotations);
        }
    }
}

#[test]
fn a_move_into_a_directory_with_an_earlier_suggestion_works_with_its_own_suggestion() {
    let support = NodeSupport::from(&KernelSupport { landlock: Ok(6), bpf: Ok(()) });
    let node = Node { support, workload: Workload::Wasm, ceiling: None };
    let programs = [Program::WriteAndReadBack("/d/a"), Program::Move("/d", "/d/a")];
    let denials = run(&node, &create(&node, &[]).unwrap(), &programs);
    let rules =
        Vec::from_iter(denials.iter().filter_map(|(_, denial)| printed_rule(denial.as_ref()?)));
    for added in [&rules[1..], &rules] {
        assert_eq!(
            run(&node, &create(&node, added).unwrap(), &programs)[1],
            (1, None),
            "{added:?}"
        );
    }
}

#[test]
fn init_is_named_as_proc_self_and_any_other_process_needs_all_of_proc() {
    let hints = HintContext { init_pid: Some(7), ..HintContext::default() };
    let watched = AuditContext { hints, ..AuditContext::default() };
    let evaluator = Evaluator::new(&Default::default(), FileAccess::default(), watched);
    for (path, expected) in [
        ("/proc/7/status", "/proc/self/status"),
        ("/proc/7/task/9/stat", "/proc/self/task"),
        ("/proc/8/status", "/proc"),
        ("/proc/cpuinfo", "/proc/cpuinfo"),
    ] {
        let read = FileOp::Use { path: path.as_ref(), rights: Rights::READ };
        let event =
            evaluator.file_event(read, &evaluator.evaluate_file(read, &|_| true), &|_| true);
        let rule = Some(format!("fs-allow={expected}:R"));
        assert_eq!((printed_rule(&event), event.needs), (rule.clone(), rule));
        assert_eq!(event.note.is_some(), expected == "/proc");
    }
}

#[test]
fn in_audit_mode_a_file_in_the_hidden_proc_gets_an_optional_rule() {
    let mut enforced = FileAccess::default();
    enforced.allow("/".as_ref(), FileKind::Dir, Rights::all());
    enforced.stop_inheritance("/proc".as_ref());
    let watched = AuditContext { trial: Some(FileAccess::default()), ..AuditContext::default() };
    let evaluator = Evaluator::new(&Default::default(), enforced, watched);
    let read = FileOp::Use { path: "/proc/self/status".as_ref(), rights: Rights::READ };
    let event = evaluator.file_event(read, &evaluator.evaluate_file(read, &|_| true), &|_| true);
    let rule = Some("fs-allow=?/proc/self/status:R".to_owned());
    assert_eq!((printed_rule(&event), event.needs), (rule.clone(), rule));
}
