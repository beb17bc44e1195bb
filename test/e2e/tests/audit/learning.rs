//! The learning workflow: run in audit mode, call `wasmlsm learn`, and repeat the run under the
//! learned policy.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Server, Task, TempTree, paths, records, run, run_ok};

use crate::{recordable_guests, task_with_data};

fn learn(id: &str) -> String {
    run_ok(&format!("wasmlsm learn {id}"))
}

/// Returns one variant of the policy learned from `id` for each of its file rights and network
/// rules. Each pair holds the removed right and the policy without it.
fn policies_missing_one_right(id: &str) -> Vec<(String, String)> {
    let policy = serde_json::from_str::<Value>(&run_ok(&format!("wasmlsm learn --json {id}")))
        .unwrap()["policy"]
        .take();
    let rules = |kind: &str| {
        Vec::from_iter(
            policy["allow"][kind]
                .as_array()
                .into_iter()
                .flatten()
                .map(|rule| rule.as_str().unwrap()),
        )
    };
    let mut edits = Vec::from_iter(rules("net").iter().map(|rule| format!("net-allow={rule}")));
    for (path, flags) in rules("fs").iter().map(|rule| rule.rsplit_once(':').unwrap()) {
        edits.extend(flags.replace("ro", "R,RDir").split(',').map(|flag| format!("{path}:{flag}")));
    }
    let without = |edit: String| {
        fs::write("/run/less.json", policy.to_string()).unwrap();
        run(["wasmlsm", "policy", "remove", "/run/less.json", &edit]).ok();
        (edit, fs::read_to_string("/run/less.json").unwrap())
    };
    edits.into_iter().map(without).collect()
}

/// Asserts that the learned policy gives the same results as audit mode, and that removing any
/// right causes a denial. Returns the policy.
///
/// `work` sets up its files, runs a task with the given annotation, and returns the task's id and
/// results.
fn assert_learned_policy_is_minimal(work: impl Fn(&str, &str) -> (String, String)) -> String {
    let denials = |id: &str| records::count(id, json!({ "verdict": "denied" }));
    let (audit_id, results) = work("mode", "audit");
    let policy = learn(&audit_id);
    let (enforced_id, enforced_results) = work("policy-inline", &policy);
    assert_eq!(
        (denials(&enforced_id), enforced_results),
        (0, results),
        "under {policy}{:#?}",
        records::read_all(&enforced_id)
    );
    let narrower = policies_missing_one_right(&audit_id);
    assert!(!narrower.is_empty());
    for (right, narrowed) in narrower {
        let (id, results) = work("policy-inline", &narrowed);
        // Without any network rule, seccomp denies a native program's `socket` call, and that
        // denial produces no record.
        let is_denied = denials(&id) > 0 || results.contains("EACCES");
        assert!(is_denied, "{right} is not needed in {policy}");
    }
    policy
}

#[test]
fn a_learned_policy_allows_the_same_work_and_has_no_unneeded_right() {
    for &guest in recordable_guests() {
        let mut work = vec![
            "read /data/in/a",
            "create /data/out/made x",
            "read /data/out/made",
            "unlink /data/out/made",
        ];
        work.extend((guest != Guest::Module).then_some("connect tcp 127.0.0.1:9"));
        let policy = assert_learned_policy_is_minimal(|key, value| {
            let data = TempTree::new("in/a=1 in/b=2 out/");
            let task = task_with_data(&data, guest).with(key, value);
            (task.id.clone(), task.run(&work).stdout)
        });
        assert!(policy.contains("/data/out:") && !policy.contains("made"), "{policy}");
        let data = TempTree::new("in/a=1 in/b=2 out/");
        let mut probe = task_with_data(&data, guest).with("policy-inline", &policy).start();
        probe.expect(
            "read /data/in/a -> ok \n read /data/in/b -> denied \n mkdir /data/out/d -> denied",
        );
    }
}

mod slow {
    use super::*;

    #[test]
    fn esbuild_bundles_the_same_under_its_learned_policy() {
        let module = paths::tool("esbuild");
        let esbuild = |data: &TempTree| {
            Task::from_entrypoint("/tool/esbuild.wasm")
                .mount_read_only(&module, "/tool")
                .mount(data.root(), "/data")
                .flags("--cwd /data")
        };
        let project = || {
            let data = TempTree::new("out/ src/secret.ts=1");
            for (name, text) in [
                ("src/main.ts", "import { twice } from '@lib/math'; console.log(twice(21))"),
                ("src/math.ts", "export const twice = (n: number) => 2 * n"),
                (
                    "tsconfig.json",
                    r#"{"compilerOptions": {"baseUrl": ".", "paths": {"@lib/*": ["src/*"]}}}"#,
                ),
            ] {
                fs::write(data.path(name), text).unwrap();
            }
            data
        };
        let policy = assert_learned_policy_is_minimal(|key, value| {
            let data = project();
            let task = esbuild(&data).with(key, value);
            task.run(&["src/main.ts", "--bundle", "--minify", "--outfile=out/app.js"]);
            let bundle = fs::read_to_string(data.path("out/app.js")).unwrap_or_default();
            assert!(key != "mode" || bundle.contains("console.log"));
            (task.id, bundle)
        });
        esbuild(&project())
            .with("policy-inline", &policy)
            .run(&["src/secret.ts"])
            .assert_fails_with("denied reading /data/src/secret.ts");
    }

    #[test]
    fn a_python_component_starts_cold_in_a_small_pod_and_serves_the_same_under_its_learned_policy()
    {
        let data = TempTree::new("page=welcome secret=s");
        let serve = |key: &str, value: &str| {
            let task = Task::from_entrypoint("/tool/app.wasm")
                .mount_read_only(paths::tool("python"), "/tool")
                .mount(data.root(), "/data");
            Server::start(
                &task.flags("--cpus 0.1 --memory-limit 67108864 --cwd /data").with(key, value),
                8080,
            )
        };
        let policy = assert_learned_policy_is_minimal(|key, value| {
            let server = serve(key, value);
            let results = (server.session.id.clone(), server.body("") + &server.body("data/page"));
            assert!(key != "mode" || results.1 == "hellowelcome", "{results:?}");
            assert_eq!(server.body("relative/page"), server.body("data/page"));
            assert_eq!(server.stop().status, 0);
            results
        });
        assert_eq!(serve("policy-inline", &policy).body("data/secret"), "PermissionError");
    }

    #[test]
    fn a_tasks_stderr_yields_the_same_learned_policy_as_its_log() {
        let data = TempTree::new("a=1 out/");
        let task = task_with_data(&data, Guest::Component).with("mode", "audit");
        let outcome = task.run(&[
            "read /data/a",
            "create /data/out/new x",
            "connect tcp 127.0.0.1:9",
            "warn hello",
        ]);
        let stamped: String =
            outcome.stderr.lines().map(|line| format!("2026-01-01T00:00:00Z {line}\n")).collect();
        fs::write("/run/stderr", stamped).unwrap();
        let learned = run(["sh", "-c", "wasmlsm learn - </run/stderr"]);
        assert_eq!(learned.ok(), learn(&task.id));
        assert!(!learned.stderr.contains("dropped"), "{learned:?}");
        run(["sh", "-c", "tail -n 2 /run/stderr | wasmlsm learn -"])
            .assert_stderr_has("lines may have been dropped");
    }

    #[test]
    fn a_hostile_file_name_is_escaped_in_every_output_format() {
        let name =
            "a'\"$(touch${IFS}/run/owned)`x`;b:*\u{1b}[2J\u{202e}#é\\".replace('/', "\u{2215}");
        let data = TempTree::new("beside=2");
        fs::write(data.path(&name), "1").unwrap();
        let (task, read) = (
            task_with_data(&data, Guest::Module).with("mode", "audit"),
            format!("read /data/{name}"),
        );
        let outcome = task.run(&[&read]);
        records::find(&task.id, json!({ "path": format!("/data/{name}") }));
        let forms = [
            "audit",
            "audit --json",
            "audit --summary",
            "learn",
            "learn --format annotations",
            "learn --format dmng",
        ];
        for text in forms
            .map(|form| run_ok(&format!("wasmlsm {form} {}", task.id)))
            .iter()
            .chain([&outcome.stderr])
        {
            assert!(!text.contains(['\u{1b}', '\u{202e}']), "{text:?}");
        }
        let work = [&*read, "read /data/beside"];
        assert_eq!(
            task_with_data(&data, Guest::Module)
                .with("policy-inline", &learn(&task.id))
                .run(&work)
                .ok(),
            "ok 1\nEACCES"
        );
        let flags = run_ok(&format!("wasmlsm learn --format annotations {}", task.id));
        let args = run(["sh", "-c", &format!("printf '%s\\n' {flags}")]).stdout;
        let (key, value) = args.lines().nth(1).unwrap().split_once('=').unwrap();
        assert_eq!(
            task_with_data(&data, Guest::Module).annotation(key, value).run(&work).ok(),
            "ok 1\nEACCES"
        );
    }
}
