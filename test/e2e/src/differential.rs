//! Compares what a process sees under runc with what it sees under wasmlsm.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Once;

use crate::image::Image;
use crate::{Client, Outcome, RUNTIME, Tree, must, node, paths};

/// An image of busybox, with `/observe`, which prints what it sees.
pub const IMAGE: &str = "test.example/observe:1";
/// The runtime that wasmlsm is compared with.
pub const RUNC: &str = "io.containerd.runc.v2";
/// runc, and then wasmlsm.
pub const RUNTIMES: [&str; 2] = [RUNC, RUNTIME];
/// The annotation that lets a task do what it could under runc.
pub const UNCONFINED: &str = "wasmlsm.io/policy=container";

/// How the lines start that may differ, and the words of `docs/runc.md` that say why.
const KNOWN_DIFFERENCES: &[(&str, &str)] = &[
    ("status NoNewPrivs", "`no_new_privs` is always set"),
    ("status Seccomp:", "There is always a seccomp filter"),
    ("device /dev/mqueue drwxrwxrwt 0:", "`/dev/mqueue` belongs to the root group"),
];

/// Puts a current runc in the place of this machine's, and returns an archive of [`IMAGE`].
pub fn prepare() -> String {
    static READY: Once = Once::new();
    READY.call_once(|| {
        node::require_own();
        let runc = paths::tool("runc/env/bin/runc");
        // Bound there itself, it would start the program beneath that mount as its init.
        fs::write("/var/lib/runc", format!("#!/bin/sh\nexec {} \"$@\"\n", runc.display())).unwrap();
        must("chmod 755 /var/lib/runc");
        must("mount --bind /var/lib/runc /usr/sbin/runc");
        // A user namespace may mount `/proc` only if the node has one that nothing is mounted in.
        fs::create_dir("/run/whole-proc").unwrap();
        must("mount -t proc none /run/whole-proc");
        fs::write(
            "/run/passwd",
            "root:x:0:0::/root:/bin/sh\nuser:x:1000:1000::/home/user:/bin/sh\n",
        )
        .unwrap();
    });
    let busybox = paths::tool("busybox/bin/busybox");
    let files: [(&str, PathBuf); 6] = [
        ("bin/busybox", busybox.clone()),
        ("bin/sh", busybox),
        ("observe", paths::repository().join("test/guests/observe.sh")),
        ("etc/passwd", "/run/passwd".into()),
        ("probe", paths::guests().join("probe")),
        ("probe.wasm", paths::guests().join("probe.wasm")),
    ];
    Image::of_paths(IMAGE, &[], &files.map(|(name, file)| (name.into(), file))).save()
}

/// The lines of `output`, without what differs between any two containers.
fn facts(output: &str) -> BTreeSet<String> {
    let fact = |line: &str| {
        if let Some((kind, _)) =
            line.strip_prefix("namespace ").and_then(|link| link.split_once(':'))
        {
            let of_node = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
            let is_of_node = line.trim().ends_with(of_node.to_str().unwrap());
            return format!(
                "namespace {kind} {}",
                if is_of_node { "of the node" } else { "apart" }
            );
        }
        let is_id =
            |word: &&str| word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        let ids = line.split(|letter: char| !letter.is_ascii_alphanumeric()).filter(is_id);
        let line = ids.fold(line.to_owned(), |line, id| line.replace(id, "ID"));
        Vec::from_iter(line.split_whitespace()).join(" ")
    };
    output.lines().map(fact).collect()
}

/// The differences of several cases, so that one run of a test shows them all.
#[derive(Default)]
pub struct Comparison {
    /// Each difference, with the cases that have it.
    differences: BTreeMap<String, Vec<String>>,
}

impl Comparison {
    /// Compares two outputs of `/observe`. runc's must have each of `expected`, which shows that
    /// the case has the effect that it is meant to.
    pub fn outputs(&mut self, case: &str, outputs: [&str; 2], expected: &[&str]) {
        self.lines(case, outputs, &[expected, &["umask "]].concat());
    }

    /// The same for any two texts that have one fact on each line.
    pub fn lines(&mut self, case: &str, [runc, wasmlsm]: [&str; 2], expected: &[&str]) {
        let manual = fs::read_to_string(paths::repository().join("docs/runc.md")).unwrap();
        let is_listed = |line: &&String| {
            KNOWN_DIFFERENCES
                .iter()
                .any(|(start, reason)| line.starts_with(start) && manual.contains(reason))
        };
        let (runc, wasmlsm) = (facts(runc), facts(wasmlsm));
        let mut lines = Vec::new();
        for text in expected {
            if !runc.iter().any(|line| line.contains(text)) {
                lines.push(format!("runc lacks {text:?}"));
            }
        }
        for (name, one, other) in [("runc   ", &runc, &wasmlsm), ("wasmlsm", &wasmlsm, &runc)] {
            let only = one.difference(other).filter(|line| !is_listed(line));
            lines.extend(only.map(|line| format!("{name} {line}")));
        }
        lines.iter().for_each(|line| self.note(case, line));
    }

    /// Compares two runs of `/observe`, which must both succeed.
    pub fn runs(&mut self, case: &str, [runc, wasmlsm]: &[Outcome; 2], expected: &[&str]) {
        if (runc.status, wasmlsm.status) == (0, 0) {
            self.outputs(case, [&runc.stdout, &wasmlsm.stdout], expected);
        } else {
            self.note_statuses(case, [runc, wasmlsm]);
        }
    }

    /// Compares two runs that must fail with the same status, and both say `words`.
    pub fn failures(&mut self, case: &str, [runc, wasmlsm]: &[Outcome; 2], words: &str) {
        let says =
            |run: &Outcome| format!("{}{}", run.stdout, run.stderr).to_lowercase().contains(words);
        if runc.status == 0 || runc.status != wasmlsm.status || !says(runc) || !says(wasmlsm) {
            self.note_statuses(&format!("{case}, which must say {words:?}"), [runc, wasmlsm]);
        }
    }

    fn note_statuses(&mut self, case: &str, runs: [&Outcome; 2]) {
        let [runc, wasmlsm] = runs.map(|run| {
            format!(
                "{} {} {}",
                run.status,
                run.stdout.lines().last().unwrap_or_default(),
                run.stderr.trim()
            )
        });
        self.note(case, &format!("runc    {runc}\nwasmlsm {wasmlsm}"));
    }

    fn note(&mut self, case: &str, text: &str) {
        self.differences.entry(text.into()).or_default().push(case.into());
    }

    /// Fails if there was a difference that the manual does not list.
    #[track_caller]
    pub fn assert_same(self) {
        let line = |(text, cases): (_, &Vec<_>)| {
            format!("{text}   ({} cases, first {:?})\n", cases.len(), cases[0])
        };
        let report: String = self.differences.iter().map(line).collect();
        assert!(report.is_empty(), "runc and wasmlsm differ:\n{report}");
    }
}

/// Compares the containers of a client like `docker`, which has [`IMAGE`] and knows runc and
/// wasmlsm as `runtimes`.
pub fn compare_client(client: &Client, runtimes: [&str; 2]) {
    let data = Tree::new("file=1 directory/");
    let under_both = |flags: &str, command: &str| {
        let flags = flags.replace("DATA", &data.root().display().to_string());
        runtimes.map(|runtime| {
            client.call(&format!("run --rm --runtime {runtime} --annotation {UNCONFINED} --hostname one {flags} {IMAGE} {command}"))
        })
    };
    // The default seccomp profile refuses `clone` with a namespace flag, by a masked comparison.
    let observe = "/observe /probe+clone_user_namespace /probe+'call+999'";
    let mut comparison = Comparison::default();
    for (flags, expected) in [
        ("", "clone_user_namespace: EPERM"),
        (
            "-u 1000 --group-add 9 -w /work -e A=1 --read-only --tmpfs /scratch --shm-size 8m",
            "cwd /work",
        ),
        (
            "--cap-drop ALL --cap-add KILL --ulimit nofile=100:200 --oom-score-adj 300",
            "open files 100 200",
        ),
        (
            "-v DATA/file:/in/file -v DATA/directory:/in/directory:ro -v /dev/urandom:/dev/random",
            "mount /in/file",
        ),
        ("--pid host --cgroupns private --device /dev/fuse", "namespace pid of the node"),
        ("--privileged", "mount /sys sysfs rw"),
    ] {
        comparison.runs(flags, &under_both(flags, observe), &[expected]);
    }
    for (command, words) in [
        ("absent", "executable file not found"),
        ("/bin/absent", "no such file or directory"),
        ("/etc", "is a directory"),
    ] {
        comparison.failures(command, &under_both("", command), words);
    }
    comparison.assert_same();
}
