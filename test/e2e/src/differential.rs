//! Compares what a process sees under runc with what it sees under wasmlsm.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::PathBuf;
use std::sync::Once;

use crate::image::Image;
use crate::{Client, Outcome, RUNTIME, TempTree, node, paths, run_ok};

/// A busybox image with the script `/observe`, which prints how its container was set up.
pub const IMAGE: &str = "test.example/observe:1";
/// The runtime that wasmlsm is compared with.
pub const RUNC: &str = "io.containerd.runc.v2";
/// Both runtimes, in the order that [`Comparison`] expects: runc, then wasmlsm.
pub const RUNTIMES: [&str; 2] = [RUNC, RUNTIME];
/// The annotation that allows a task everything that it could do under runc.
pub const UNCONFINED: &str = "wasmlsm.io/policy=container";

/// The prefix of each output line that may differ, with the text in `docs/runc.md` that documents
/// the difference. A difference is tolerated only while the manual contains that text.
const KNOWN_DIFFERENCES: &[(&str, &str)] = &[
    ("status NoNewPrivs", "`no_new_privs` is always set"),
    ("status Seccomp:", "There is always a seccomp filter"),
    ("device /dev/mqueue drwxrwxrwt 0:", "`/dev/mqueue` belongs to the root group"),
];

/// Replaces this machine's runc with a current one on the test node, and returns the path of an
/// archive of [`IMAGE`].
pub fn prepare() -> String {
    static READY: Once = Once::new();
    READY.call_once(|| {
        node::require_test_node();
        let runc = paths::tool("runc/env/bin/runc");
        // A wrapper script is mounted instead of runc itself. Otherwise runc would start the old
        // binary, which is beneath the mount, as its init.
        fs::write("/var/lib/runc", format!("#!/bin/sh\nexec {} \"$@\"\n", runc.display())).unwrap();
        run_ok("chmod 755 /var/lib/runc");
        run_ok("mount --bind /var/lib/runc /usr/sbin/runc");
        // A user namespace may mount `/proc` only if the node has a procfs mount with no other
        // mounts on top of it.
        fs::create_dir("/run/whole-proc").unwrap();
        run_ok("mount -t proc none /run/whole-proc");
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
    Image::from_paths(IMAGE, &[], &files.map(|(name, file)| (name.into(), file))).save()
}

/// Returns the lines of `output`, with the namespace and container ids that differ between any two
/// containers replaced by fixed text.
fn normalized_lines(output: &str) -> BTreeSet<String> {
    let normalize = |line: &str| {
        if let Some((kind, _)) =
            line.strip_prefix("namespace ").and_then(|target| target.split_once(':'))
        {
            let node_namespace = fs::read_link(format!("/proc/self/ns/{kind}")).unwrap();
            let is_node_namespace = line.trim().ends_with(node_namespace.to_str().unwrap());
            return format!(
                "namespace {kind} {}",
                if is_node_namespace { "of the node" } else { "apart" }
            );
        }
        let is_id =
            |word: &&str| word.len() >= 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        let ids = line.split(|character: char| !character.is_ascii_alphanumeric()).filter(is_id);
        let line = ids.fold(line.to_owned(), |line, id| line.replace(id, "ID"));
        Vec::from_iter(line.split_whitespace()).join(" ")
    };
    output.lines().map(normalize).collect()
}

/// Collects the differences of several cases, so that one test run reports all of them.
#[derive(Default)]
pub struct Comparison {
    /// Maps each difference to the cases in which it occurred.
    differences: BTreeMap<String, Vec<String>>,
}

impl Comparison {
    /// Compares two outputs of `/observe`. runc's output must contain each string in `expected`,
    /// which proves that the case has its intended effect.
    pub fn outputs(&mut self, case: &str, outputs: [&str; 2], expected: &[&str]) {
        self.lines(case, outputs, &[expected, &["umask "]].concat());
    }

    /// Like [`Self::outputs`], for any two texts that have one fact on each line.
    pub fn lines(&mut self, case: &str, [runc, wasmlsm]: [&str; 2], expected: &[&str]) {
        let manual = fs::read_to_string(paths::repository().join("docs/runc.md")).unwrap();
        let is_listed = |line: &&String| {
            KNOWN_DIFFERENCES
                .iter()
                .any(|(start, reason)| line.starts_with(start) && manual.contains(reason))
        };
        let (runc, wasmlsm) = (normalized_lines(runc), normalized_lines(wasmlsm));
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
        lines.iter().for_each(|line| self.add_difference(case, line));
    }

    /// Compares two runs of `/observe`, which must both succeed.
    pub fn runs(&mut self, case: &str, [runc, wasmlsm]: &[Outcome; 2], expected: &[&str]) {
        if (runc.status, wasmlsm.status) == (0, 0) {
            self.outputs(case, [&runc.stdout, &wasmlsm.stdout], expected);
        } else {
            self.add_status_difference(case, [runc, wasmlsm]);
        }
    }

    /// Compares two runs that must both fail with the same status and print `message`.
    pub fn failures(&mut self, case: &str, [runc, wasmlsm]: &[Outcome; 2], message: &str) {
        let has_message = |run: &Outcome| {
            format!("{}{}", run.stdout, run.stderr).to_lowercase().contains(message)
        };
        if runc.status == 0
            || runc.status != wasmlsm.status
            || !has_message(runc)
            || !has_message(wasmlsm)
        {
            self.add_status_difference(
                &format!("{case}, which must say {message:?}"),
                [runc, wasmlsm],
            );
        }
    }

    fn add_status_difference(&mut self, case: &str, runs: [&Outcome; 2]) {
        let [runc, wasmlsm] = runs.map(|run| {
            format!(
                "{} {} {}",
                run.status,
                run.stdout.lines().last().unwrap_or_default(),
                run.stderr.trim()
            )
        });
        self.add_difference(case, &format!("runc    {runc}\nwasmlsm {wasmlsm}"));
    }

    fn add_difference(&mut self, case: &str, text: &str) {
        self.differences.entry(text.into()).or_default().push(case.into());
    }

    /// Panics if there was a difference that the manual does not list.
    #[track_caller]
    pub fn assert_same(self) {
        let line = |(text, cases): (_, &Vec<_>)| {
            format!("{text}   ({} cases, first {:?})\n", cases.len(), cases[0])
        };
        let report: String = self.differences.iter().map(line).collect();
        assert!(report.is_empty(), "runc and wasmlsm differ:\n{report}");
    }
}

/// Compares containers that `client` starts under each runtime. The client must have loaded
/// [`IMAGE`]. `runtimes` holds its names for runc and wasmlsm.
pub fn compare_client(client: &Client, runtimes: [&str; 2]) {
    let data = TempTree::new("file=1 directory/");
    let under_both = |flags: &str, command: &str| {
        let flags = flags.replace("DATA", &data.root().display().to_string());
        runtimes.map(|runtime| {
            client.call(&format!("run --rm --runtime {runtime} --annotation {UNCONFINED} --hostname one {flags} {IMAGE} {command}"))
        })
    };
    // The default seccomp profile uses a masked comparison to deny `clone` with a namespace flag.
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
    for (command, message) in [
        ("absent", "executable file not found"),
        ("/bin/absent", "no such file or directory"),
        ("/etc", "is a directory"),
    ] {
        comparison.failures(command, &under_both("", command), message);
    }
    comparison.assert_same();
}
