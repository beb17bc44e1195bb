//! Checks that each kind of guest is allowed exactly what the policy evaluator allows, with seeded
//! random trees, rules and operations.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_e2e::{Guest, SeededRng, TempTree};
use wasmlsm_policy::{FileAccess, FileKind, FileOp, FileVerdict, Policy, Rights};

use crate::task_with_data;

const ROUNDS: u64 = 12;
const OPERATIONS: usize = 150;
const FLAGS: [&str; 14] = [
    "R", "W", "RDir", "MReg", "MDir", "MSym", "D", "DDir", "Refer", "ro", "rw", "write", "*",
    "*,-D",
];

/// A directory tree, and the evaluator's view of the rules on it.
struct Scenario {
    data: TempTree,
    access: FileAccess,
    /// The paths that rules name. The test never moves them, because a Landlock rule follows its
    /// inode.
    rule_paths: Vec<PathBuf>,
}

impl Scenario {
    fn host_path(&self, path: &Path) -> PathBuf {
        self.data.root().join(path.strip_prefix("/data").unwrap())
    }

    fn kind(&self, path: &Path) -> FileKind {
        FileKind::from_mode(self.host_path(path).symlink_metadata().unwrap().mode())
    }

    fn all(&self, kind: FileKind) -> Vec<PathBuf> {
        let mut found = vec![PathBuf::from("/data")];
        let mut next = 0;
        while let Some(path) = found.get(next).cloned() {
            let names = self
                .host_path(&path)
                .read_dir()
                .into_iter()
                .flatten()
                .map(|entry| entry.unwrap().file_name());
            found.extend(
                names.filter(|_| self.kind(&path) == FileKind::Dir).map(|name| path.join(name)),
            );
            next += 1;
        }
        found.sort();
        found.into_iter().filter(|path| self.kind(path) == kind).collect()
    }
}

/// Returns a random scenario with its `fs-allow` and `fs-deny` annotations.
fn random_scenario(rng: &mut SeededRng) -> (Scenario, String, String) {
    let mut items = String::from("a/ b/ ");
    for number in 0..14 {
        let directories: String =
            (0..rng.below(4)).map(|_| format!("{}/", rng.pick(&["a", "b", "c"]))).collect();
        items += &format!("{directories}file{number}=text {directories}empty{number}/ ");
    }
    let mut scenario = Scenario {
        data: TempTree::new(&items),
        access: FileAccess::default(),
        rule_paths: vec!["/data".into()],
    };
    let mut directories = scenario.all(FileKind::Dir);
    directories.retain(|directory| !directory.to_str().unwrap().contains("empty"));
    let files = scenario.all(FileKind::Regular);
    loop {
        let directory_rules = (0..3 + rng.below(6)).map(|_| {
            format!(
                "{}:{},{};",
                rng.pick(&directories).display(),
                rng.pick(&FLAGS),
                rng.pick(&FLAGS)
            )
        });
        let mut allow: String = directory_rules.collect();
        allow += &format!("/data/{}:{};", rng.pick(&["", "a", "b"]), rng.pick(&FLAGS));
        allow += &format!("{}:{}", rng.pick(&files).display(), rng.pick(&["R", "W", "rw"]));
        let denied_path =
            if rng.below(2) == 0 { rng.pick(&files) } else { rng.pick(&directories[1..]) };
        let deny = if rng.below(2) == 0 {
            format!("{}:{}", denied_path.display(), rng.pick(&["*", "write"]))
        } else {
            String::new()
        };
        // The policy is rejected if one rule appears to narrow another, so draw again.
        let Ok(policy) = Policy::from_annotations(
            [("wasmlsm.io/fs-allow", &*allow), ("wasmlsm.io/fs-deny", &*deny)],
            None,
        ) else {
            continue;
        };
        for rule in &policy.allow.fs {
            let path = rule.path.absolute(Path::new("/"));
            scenario.access.allow(&path, scenario.kind(&path), rule.rights());
            scenario.rule_paths.push(path);
        }
        for rule in &policy.deny.fs {
            scenario.access.deny(&denied_path, rule.rights(), String::new());
            scenario.rule_paths.push(denied_path.clone());
        }
        return (scenario, allow, deny);
    }
}

/// An operation that can fail only because of the policy.
struct Attempt {
    line: String,
    verdict: FileVerdict,
    /// The probe's answers that are consistent with the verdict.
    answers: Vec<&'static str>,
}

fn random_attempt(scenario: &Scenario, rng: &mut SeededRng, serial: usize) -> Option<Attempt> {
    let (files, directories) = (scenario.all(FileKind::Regular), scenario.all(FileKind::Dir));
    let (file, directory) = (rng.pick(&files), rng.pick(&directories));
    let new = directory.join(format!("new{serial}"));
    let is_movable =
        |path: &Path| !scenario.rule_paths.iter().any(|rule_paths| rule_paths.starts_with(path));
    let is_empty = scenario.host_path(&directory).read_dir().unwrap().next().is_none();
    let regular = FileKind::Regular;
    let (verb, paths, operation) = match rng.below(11) {
        0 => ("read", vec![&file], FileOp::Use { path: &file, rights: Rights::READ }),
        1 => ("write", vec![&file], FileOp::Use { path: &file, rights: Rights::WRITE }),
        2 => ("replace", vec![&file], FileOp::Use { path: &file, rights: Rights::W }),
        // A directory that is denied with `*` appears empty, so listing it is not compared.
        3 if !scenario.access.denied(&directory).is_all() => {
            ("list", vec![&directory], FileOp::Use { path: &directory, rights: Rights::LIST })
        }
        4 => (
            "create",
            vec![&new],
            FileOp::Create { path: &new, kind: regular, rights: Rights::WRITE },
        ),
        5 => (
            "mkdir",
            vec![&new],
            FileOp::Create { path: &new, kind: FileKind::Dir, rights: Rights::empty() },
        ),
        6 => (
            "symlink target",
            vec![&new],
            FileOp::Create { path: &new, kind: FileKind::Symlink, rights: Rights::empty() },
        ),
        7 if is_movable(&file) => {
            ("unlink", vec![&file], FileOp::Remove { path: &file, kind: regular })
        }
        8 if is_movable(&directory) && is_empty => {
            ("rmdir", vec![&directory], FileOp::Remove { path: &directory, kind: FileKind::Dir })
        }
        9 if is_movable(&file) => (
            "rename",
            vec![&file, &new],
            FileOp::Rename { from: &file, to: &new, kind: regular, replaces: None },
        ),
        10 if is_movable(&file) => {
            ("link", vec![&file, &new], FileOp::Link { from: &file, to: &new, kind: regular })
        }
        _ => return None,
    };
    let verdict = scenario.access.evaluate(operation);
    let mut answers = vec!["ok"];
    if verdict != FileVerdict::Allowed {
        answers = vec!["EACCES", "EROFS"];
        // Both Landlock and a mount boundary deny a rename or hard link with EXDEV.
        if paths.len() == 2 {
            answers.push("EXDEV");
        }
        // A directory that is denied with `*` is covered by an empty one, so its files seem absent.
        if paths
            .iter()
            .filter_map(|path| path.parent())
            .any(|parent| scenario.access.denied(parent).is_all())
        {
            answers.push("ENOENT");
        }
    }
    let paths: Vec<_> = paths.iter().map(|path| path.to_str().unwrap()).collect();
    Some(Attempt { line: format!("{verb} {}", paths.join(" ")), verdict, answers })
}

fn compare_with_the_evaluator(guest: Guest) {
    let mut counts = [0, 0];
    for seed in 0..ROUNDS {
        let mut rng = SeededRng::new(seed);
        let (scenario, allow, deny) = random_scenario(&mut rng);
        let mut probe =
            task_with_data(&scenario.data, guest, &allow).with("fs-deny", &deny).start();
        for serial in 0..OPERATIONS {
            let Some(Attempt { line, verdict, answers }) =
                random_attempt(&scenario, &mut rng, serial)
            else {
                continue;
            };
            let answer = probe.request(&line);
            assert!(
                answers.contains(&answer.split(' ').next().unwrap()),
                "seed {seed}, allow {allow}, deny {deny}: `{line}` gave {answer}, not {verdict:?}"
            );
            counts[usize::from(verdict == FileVerdict::Allowed)] += 1;
        }
    }
    assert!(counts.iter().all(|count| *count > 200), "too few were denied or allowed: {counts:?}");
}

#[test]
fn the_kernel_allows_exactly_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::Native);
}

#[test]
fn a_module_is_allowed_exactly_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::Module);
}

#[test]
fn a_component_is_allowed_exactly_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::Component);
}

#[test]
fn a_wasi_0_3_component_is_allowed_exactly_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::P3);
}
