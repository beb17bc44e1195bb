//! Each kind of guest gets what the evaluator says, on seeded random trees, rules and operations.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use wasmlsm_e2e::{Dice, Guest, Tree};
use wasmlsm_policy::{FileAccess, FileKind, FileOp, FileVerdict, Policy, Rights};

use crate::over;

const ROUNDS: u64 = 12;
const OPERATIONS: usize = 150;
const FLAGS: [&str; 14] = [
    "R", "W", "RDir", "MReg", "MDir", "MSym", "D", "DDir", "Refer", "ro", "rw", "write", "*",
    "*,-D",
];

struct World {
    data: Tree,
    access: FileAccess,
    /// Paths that rules name. They stay where they are, since a rule follows its inode.
    named: Vec<PathBuf>,
}

impl World {
    fn outside(&self, path: &Path) -> PathBuf {
        self.data.root().join(path.strip_prefix("/data").unwrap())
    }

    fn kind(&self, path: &Path) -> FileKind {
        FileKind::from_mode(self.outside(path).symlink_metadata().unwrap().mode())
    }

    fn all(&self, kind: FileKind) -> Vec<PathBuf> {
        let mut found = vec![PathBuf::from("/data")];
        let mut next = 0;
        while let Some(path) = found.get(next).cloned() {
            let names = self
                .outside(&path)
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

/// A world, and its `fs-allow` and `fs-deny`.
fn world(dice: &mut Dice) -> (World, String, String) {
    let mut items = String::from("a/ b/ ");
    for number in 0..14 {
        let folders: String =
            (0..dice.below(4)).map(|_| format!("{}/", dice.pick(&["a", "b", "c"]))).collect();
        items += &format!("{folders}file{number}=text {folders}empty{number}/ ");
    }
    let mut world = World {
        data: Tree::new(&items),
        access: FileAccess::default(),
        named: vec!["/data".into()],
    };
    let mut folders = world.all(FileKind::Dir);
    folders.retain(|folder| !folder.to_str().unwrap().contains("empty"));
    let files = world.all(FileKind::Regular);
    loop {
        let on_folders = (0..3 + dice.below(6)).map(|_| {
            format!(
                "{}:{},{};",
                dice.pick(&folders).display(),
                dice.pick(&FLAGS),
                dice.pick(&FLAGS)
            )
        });
        let mut allow: String = on_folders.collect();
        allow += &format!("/data/{}:{};", dice.pick(&["", "a", "b"]), dice.pick(&FLAGS));
        allow += &format!("{}:{}", dice.pick(&files).display(), dice.pick(&["R", "W", "rw"]));
        let place = if dice.below(2) == 0 { dice.pick(&files) } else { dice.pick(&folders[1..]) };
        let deny = if dice.below(2) == 0 {
            format!("{}:{}", place.display(), dice.pick(&["*", "write"]))
        } else {
            String::new()
        };
        // A rule that seems to narrow another is refused.
        let Ok(policy) = Policy::from_annotations(
            [("wasmlsm.io/fs-allow", &*allow), ("wasmlsm.io/fs-deny", &*deny)],
            None,
        ) else {
            continue;
        };
        for rule in &policy.allow.fs {
            let path = rule.path.absolute(Path::new("/"));
            world.access.allow(&path, world.kind(&path), rule.rights());
            world.named.push(path);
        }
        for rule in &policy.deny.fs {
            world.access.deny(&place, rule.rights(), String::new());
            world.named.push(place.clone());
        }
        return (world, allow, deny);
    }
}

/// An operation that only a policy could make fail.
struct Attempt {
    line: String,
    verdict: FileVerdict,
    /// The answers that agree with the verdict.
    answers: Vec<&'static str>,
}

fn attempt(world: &World, dice: &mut Dice, fresh: usize) -> Option<Attempt> {
    let (files, folders) = (world.all(FileKind::Regular), world.all(FileKind::Dir));
    let (file, folder) = (dice.pick(&files), dice.pick(&folders));
    let new = folder.join(format!("new{fresh}"));
    let is_loose = |path: &Path| !world.named.iter().any(|named| named.starts_with(path));
    let is_empty = world.outside(&folder).read_dir().unwrap().next().is_none();
    let regular = FileKind::Regular;
    let (verb, paths, operation) = match dice.below(11) {
        0 => ("read", vec![&file], FileOp::Use { path: &file, rights: Rights::READ }),
        1 => ("write", vec![&file], FileOp::Use { path: &file, rights: Rights::WRITE }),
        2 => ("replace", vec![&file], FileOp::Use { path: &file, rights: Rights::W }),
        // A folder that is denied altogether looks empty.
        3 if !world.access.denied(&folder).is_all() => {
            ("list", vec![&folder], FileOp::Use { path: &folder, rights: Rights::LIST })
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
        7 if is_loose(&file) => {
            ("unlink", vec![&file], FileOp::Remove { path: &file, kind: regular })
        }
        8 if is_loose(&folder) && is_empty => {
            ("rmdir", vec![&folder], FileOp::Remove { path: &folder, kind: FileKind::Dir })
        }
        9 if is_loose(&file) => (
            "rename",
            vec![&file, &new],
            FileOp::Rename { from: &file, to: &new, kind: regular, replaces: None },
        ),
        10 if is_loose(&file) => {
            ("link", vec![&file, &new], FileOp::Link { from: &file, to: &new, kind: regular })
        }
        _ => return None,
    };
    let verdict = world.access.judge(operation);
    let mut answers = vec!["ok"];
    if verdict != FileVerdict::Allowed {
        answers = vec!["EACCES", "EROFS"];
        // Both Landlock and a mount boundary refuse a move in this way.
        if paths.len() == 2 {
            answers.push("EXDEV");
        }
        // An empty directory is mounted over one that is denied altogether.
        if paths
            .iter()
            .filter_map(|path| path.parent())
            .any(|parent| world.access.denied(parent).is_all())
        {
            answers.push("ENOENT");
        }
    }
    let paths: Vec<_> = paths.iter().map(|path| path.to_str().unwrap()).collect();
    Some(Attempt { line: format!("{verb} {}", paths.join(" ")), verdict, answers })
}

fn compare_with_the_evaluator(guest: Guest) {
    let mut tally = [0, 0];
    for seed in 0..ROUNDS {
        let mut dice = Dice::new(seed);
        let (world, allow, deny) = world(&mut dice);
        let mut probe = over(&world.data, guest, &allow).with("fs-deny", &deny).start();
        for fresh in 0..OPERATIONS {
            let Some(Attempt { line, verdict, answers }) = attempt(&world, &mut dice, fresh) else {
                continue;
            };
            let answer = probe.ask(&line);
            assert!(
                answers.contains(&answer.split(' ').next().unwrap()),
                "seed {seed}, allow {allow}, deny {deny}: `{line}` gave {answer}, not {verdict:?}"
            );
            tally[usize::from(verdict == FileVerdict::Allowed)] += 1;
        }
    }
    assert!(tally.iter().all(|count| *count > 200), "too few were denied or allowed: {tally:?}");
}

#[test]
fn the_kernel_allows_just_what_the_evaluator_does() {
    compare_with_the_evaluator(Guest::Native);
}

#[test]
fn a_module_is_allowed_just_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::Module);
}

#[test]
fn a_component_is_allowed_just_what_the_evaluator_allows() {
    compare_with_the_evaluator(Guest::Component);
}
