//! Tests of the gate, which is the policy check in front of each WASI call. Landlock is turned off,
//! so anything that the gate wrongly allows takes effect.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Dir, FileType, Mode, OFlags, ResolveFlags};
use wasmlsm_e2e::{SeededRng, Session, TempTree, command, node, run_ok};

use crate::model::{Expected, Model, Node, RULES};
use crate::{MODULES, as_user, home};

const TOP_DIRECTORIES: [&str; 4] = ["rw", "ro", "make", "none"];

#[test]
fn a_padded_path_is_checked_as_the_file_that_it_names() {
    let home = home();
    home.add("d/x/ d/keep=1 out/x/ out/gone=1");
    for module in MODULES {
        for padding in [0, 2042, 2043, 2044, 5000] {
            home.add("out/gone=1");
            let [keep, gone] = [("d", "keep"), ("out", "gone")]
                .map(|(top, name)| format!("unlink+{top}/x/../{}{name}", "./".repeat(padding)));
            let rules = "--no-landlock --fs-allow d:ro,MReg --fs-allow out:rw";
            let outcome = as_user(&home, &format!("run {module} --dir . {rules} -- {keep} {gone}"));
            assert_eq!(
                outcome.assert_stderr_has("d/keep; allow with").ok(),
                "EACCES\nok",
                "{padding}"
            );
            assert!(home.path("d/keep").exists() && !home.path("out/gone").exists());
        }
    }
}

#[test]
fn a_path_that_cannot_be_resolved_gets_the_matching_errno() {
    let home = home();
    home.add("data/loop->loop data/absolute->/etc");
    let too_long = format!("unlink+data/{}a", "./".repeat(9000));
    let work =
        "read+data/a/x unlink+data/absent/x read+data/loop read+data/absolute read+data/../../x";
    for module in MODULES {
        let line = format!("run {module} --dir . --no-landlock -- {work} {too_long} read+data/a");
        let answers = "ENOTDIR\nENOENT\nELOOP\nEPERM\nEPERM\nENAMETOOLONG\nok 1";
        assert_eq!(as_user(&home, &line).ok(), answers);
    }
}

/// Returns a path of thirteen nested directories. Two of these joined are longer than `PATH_MAX`.
fn long_subpath() -> String {
    vec!["x".repeat(200); 13].join("/")
}

fn initial_model() -> Model {
    let mut nodes = BTreeMap::new();
    for top in TOP_DIRECTORIES {
        let (half, bottom) = (
            Path::new(top).join(long_subpath()),
            Path::new(top).join(long_subpath()).join(long_subpath()),
        );
        for directory in [top.into(), Path::new(top).join("d"), half, bottom] {
            nodes.extend(directory.ancestors().map(|path| (path.to_owned(), Node::Directory)));
            nodes.insert(directory.join("a"), Node::File(top.into()));
            nodes.insert(directory.join("long"), Node::Symlink(long_subpath()));
            let up = "../".repeat(directory.iter().count());
            nodes.insert(directory.join("to-rw"), Node::Symlink(format!("{up}rw")));
            nodes.insert(directory.join("to-ro"), Node::Symlink(format!("{up}ro/d/")));
            nodes.insert(directory.join("secret"), Node::Symlink(format!("{up}none/a")));
            nodes.insert(directory.join("dangling"), Node::Symlink(format!("{up}make/new")));
        }
    }
    Model(nodes)
}

fn write_tree(root: &Path, model: &Model) {
    for (path, node) in &model.0 {
        let make = |directory: std::os::fd::BorrowedFd<'_>, name: &Path| match node {
            Node::Directory => rustix::fs::mkdirat(directory, name, Mode::RWXU),
            Node::Symlink(target) => rustix::fs::symlinkat(target, directory, name),
            Node::File(text) => {
                rustix::fs::openat(directory, name, OFlags::CREATE | OFlags::WRONLY, Mode::RWXU)
                    .map(|file| File::from(file).write_all(text.as_bytes()).unwrap())
            }
        };
        wasmlsm_longpath::at(CWD, &root.join(path), ResolveFlags::empty(), make).unwrap();
    }
}

fn read_tree(root: &Path) -> Model {
    let (mut nodes, mut pending) = (BTreeMap::new(), vec![PathBuf::new()]);
    while let Some(path) = pending.pop() {
        let whole = root.join(&path);
        let open = || wasmlsm_longpath::open(&whole, OFlags::RDONLY, Mode::empty()).unwrap();
        let node = match FileType::from_raw_mode(wasmlsm_longpath::lstat(&whole).unwrap().st_mode) {
            FileType::Symlink => {
                Node::Symlink(wasmlsm_longpath::read_link(&whole).unwrap().display().to_string())
            }
            FileType::Directory => {
                for entry in Dir::new(open()).unwrap().map(Result::unwrap) {
                    let name = OsStr::from_bytes(entry.file_name().to_bytes());
                    pending.extend((name != "." && name != "..").then(|| path.join(name)));
                }
                Node::Directory
            }
            _ => Node::File(io::read_to_string(File::from(open())).unwrap()),
        };
        nodes.insert(path, node);
    }
    Model(nodes)
}

fn random_path(rng: &mut SeededRng) -> String {
    let mut steps = vec![rng.pick(&["rw", "rw", "ro", "make", "none"]).to_owned()];
    for _ in 0..rng.below(3) {
        let step = match rng.below(10) {
            0 => long_subpath(),
            1 => "./".repeat(2030 + rng.below(30)) + ".",
            2 => "d/../".repeat(rng.below(900)) + "d",
            3 => "long/long".into(),
            _ => rng.pick(&["d", "d", "long", "to-rw", "to-ro", "..", "", "new"]).into(),
        };
        steps.push(step);
    }
    steps.push(
        rng.pick(&["a", "a", "a", "new", "new", "b", "d", "secret", "dangling", "to-ro"]).into(),
    );
    steps.join("/") + rng.pick(&["", "", "", "", "", "", "", "", "/", "/.", "/.."])
}

/// Returns whether `path` is one for which Wasmtime fails some calls that Linux would allow.
fn is_unusual(path: &str) -> bool {
    path.len() >= 4096 || path.ends_with(['/', '.'])
}

#[test]
fn on_long_padded_and_symlinked_paths_the_gate_agrees_with_a_reference_model() {
    let home = TempTree::with_guests("");
    let mut counts = BTreeMap::<_, usize>::new();
    for (seed, module) in (0..).zip(MODULES.iter().cycle().take(node::scaled(9, 200))) {
        let (mut rng, mut model, place) =
            (SeededRng::new(seed), initial_model(), TempTree::new(""));
        write_tree(&place.path("tree"), &model);
        let module = home.path(module);
        let mut client =
            command(["wasmlsm", "run", "--no-landlock", "--mapdir", "tree:/", "--fs-allow", RULES]);
        client.arg(module).current_dir(place.root()).env("HOME", home.root());
        let mut probe = Session::new("the gate", client, || ());
        for _ in 0..400 {
            let call = rng.pick(&[
                "read", "list", "replace", "truncate", "create", "mkdir", "symlink", "unlink",
                "rmdir", "rename",
            ]);
            let path = random_path(&mut rng);
            let second = match call {
                "rename" => random_path(&mut rng),
                "symlink" => rng.pick(&["a", "../ro/a", "../none", "../../..", "new"]).into(),
                _ => format!("text{}", rng.below(100)),
            };
            let line = match call {
                "rename" => format!("rename /{path} /{second}"),
                "symlink" => format!("symlink {second} /{path}"),
                _ => format!("{call} /{path} {second}"),
            };
            let (answer, expected) = (probe.request(&line), model.expect(call, &path, &second));
            let (succeeded, may_fail) =
                (answer.starts_with("ok"), is_unusual(&path) || is_unusual(&second));
            let (outcome, is_as_expected) = match expected {
                Expected::Succeeds(after) if succeeded => {
                    model = after;
                    ("allowed", true)
                }
                Expected::Succeeds(_) => ("allowed, but failed", may_fail),
                Expected::Denied => ("denied", answer == "EACCES" || (may_fail && !succeeded)),
                Expected::Fails => ("failed", !succeeded),
            };
            assert!(
                is_as_expected,
                "seed {seed}: the model says {outcome}, and the guest got {answer}: {line}"
            );
            *counts
                .entry((outcome, line.len() > 4096 || path.contains("long/long")))
                .or_default() += 1;
        }
        probe.finish().ok();
        assert!(read_tree(&place.path("tree")) == model, "seed {seed}: the trees differ");
    }
    for case in [("allowed", false), ("allowed", true), ("denied", false), ("denied", true)] {
        assert!(counts.get(&case) > Some(&10), "too few cases are {case:?}: {counts:?}");
    }
}

#[test]
fn no_file_gains_rights_by_being_moved_to_another_rules_path() {
    let home = home();
    home.add("d/keep=1 d/out=2 d/other=3 d/secret/key=4 d/public/");
    run_ok(&format!("chown -R 1000:1000 {}", home.root().display()));
    let rules = "--fs-allow d:MReg,D,MDir,DDir --fs-allow d/out:rw --fs-allow d/public:ro";
    let work = "unlink+d/out link+d/keep+d/out rename+d/keep+d/out rename+d/secret+d/public rename+d/other+d/moved";
    let outcome =
        as_user(&home, &format!("run probe.wasm --no-landlock --dir d {rules} -- {work}"));
    assert_eq!(outcome.ok(), "ok\nEXDEV\nEXDEV\nEXDEV\nok");
}
