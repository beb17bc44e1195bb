//! The loop: a run in audit mode, `wasmlsm learn`, and the same run under what that wrote.

use std::fs;

use serde_json::{Value, json};
use wasmlsm_e2e::{Guest, Server, Task, Tree, must, paths, records, run};

use crate::{over, recordable};

fn learn(id: &str) -> String {
    must(&format!("wasmlsm learn {id}"))
}

/// The policy learned from `id`, once for each right or network rule of it, without that.
fn each_less_one_right(id: &str) -> Vec<(String, String)> {
    let policy = serde_json::from_str::<Value>(&must(&format!("wasmlsm learn --json {id}")))
        .unwrap()["policy"]
        .take();
    let rules = |kind: &str| {
        Vec::from_iter(
            policy["allow"][kind].as_array().into_iter().flatten().map(|own| own.as_str().unwrap()),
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

/// `work` sets its files up, runs a task with that annotation, and returns its id and all its results.
fn assert_the_loop_closes(work: impl Fn(&str, &str) -> (String, String)) -> String {
    let denials = |id: &str| records::count(id, json!({ "verdict": "denied" }));
    let (trial, results) = work("mode", "audit");
    let policy = learn(&trial);
    let (real, again) = work("policy-inline", &policy);
    assert_eq!((denials(&real), again), (0, results), "under {policy}{:#?}", records::of(&real));
    let narrower = each_less_one_right(&trial);
    assert!(!narrower.is_empty());
    for (right, less) in narrower {
        let (id, results) = work("policy-inline", &less);
        // With no network rule, seccomp refuses a native program its socket, which leaves no record.
        let is_denied = denials(&id) > 0 || results.contains("EACCES");
        assert!(is_denied, "{right} is not needed in {policy}");
    }
    policy
}

#[test]
fn a_learned_policy_does_the_same_work_with_each_right_needed_and_no_file_beside() {
    for guest in recordable() {
        let mut work = vec![
            "read /data/in/a",
            "create /data/out/made x",
            "read /data/out/made",
            "unlink /data/out/made",
        ];
        work.extend((guest != Guest::Module).then_some("connect tcp 127.0.0.1:9"));
        let policy = assert_the_loop_closes(|key, value| {
            let data = Tree::new("in/a=1 in/b=2 out/");
            let task = over(&data, guest).with(key, value);
            (task.id.clone(), task.run(&work).stdout)
        });
        assert!(policy.contains("/data/out:") && !policy.contains("made"), "{policy}");
        let data = Tree::new("in/a=1 in/b=2 out/");
        let mut probe = over(&data, guest).with("policy-inline", &policy).start();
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
        let esbuild = |data: &Tree| {
            Task::of("/tool/esbuild.wasm")
                .mount_read_only(&module, "/tool")
                .mount(data.root(), "/data")
                .flags("--cwd /data")
        };
        let project = || {
            let data = Tree::new("out/ src/secret.ts=1");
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
        let policy = assert_the_loop_closes(|key, value| {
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
            .fails("denied reading /data/src/secret.ts");
    }

    #[test]
    fn a_python_component_starts_cold_in_a_small_pod_and_serves_the_same_under_its_learned_policy()
    {
        let data = Tree::new("page=welcome secret=s");
        let serve = |key: &str, value: &str| {
            let task = Task::of("/tool/app.wasm")
                .mount_read_only(paths::tool("python"), "/tool")
                .mount(data.root(), "/data");
            Server::start(&task.flags("--cpus 0.1 --memory-limit 67108864").with(key, value), 8080)
        };
        let policy = assert_the_loop_closes(|key, value| {
            let server = serve(key, value);
            let results = (server.session.id.clone(), server.body("") + &server.body("data/page"));
            assert!(key != "mode" || results.1 == "hellowelcome", "{results:?}");
            assert_eq!(server.stop().status, 143);
            results
        });
        assert_eq!(serve("policy-inline", &policy).body("data/secret"), "PermissionError");
    }

    #[test]
    fn a_tasks_stderr_teaches_the_same_as_its_log() {
        let data = Tree::new("a=1 out/");
        let task = over(&data, Guest::Component).with("mode", "audit");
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
            .says("lines may have been dropped");
    }

    #[test]
    fn a_hostile_name_stays_text_in_every_form() {
        let name =
            "a'\"$(touch${IFS}/run/owned)`x`;b:*\u{1b}[2J\u{202e}#é\\".replace('/', "\u{2215}");
        let data = Tree::new("beside=2");
        fs::write(data.path(&name), "1").unwrap();
        let (task, read) =
            (over(&data, Guest::Module).with("mode", "audit"), format!("read /data/{name}"));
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
            .map(|form| must(&format!("wasmlsm {form} {}", task.id)))
            .iter()
            .chain([&outcome.stderr])
        {
            assert!(!text.contains(['\u{1b}', '\u{202e}']), "{text:?}");
        }
        let work = [&*read, "read /data/beside"];
        assert_eq!(
            over(&data, Guest::Module).with("policy-inline", &learn(&task.id)).run(&work).ok(),
            "ok 1\nEACCES"
        );
        let flags = must(&format!("wasmlsm learn --format annotations {}", task.id));
        let words = run(["sh", "-c", &format!("printf '%s\\n' {flags}")]).stdout;
        let (key, value) = words.lines().nth(1).unwrap().split_once('=').unwrap();
        assert_eq!(
            over(&data, Guest::Module).annotation(key, value).run(&work).ok(),
            "ok 1\nEACCES"
        );
    }
}
