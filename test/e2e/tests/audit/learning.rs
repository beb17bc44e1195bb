//! The learning workflow: run in audit mode, call `wasmlsm learn`, and repeat the run under the
//! learned policy.

use std::fs;

use serde_json::json;
use wasmlsm_e2e::learning::{assert_learned_policy_is_minimal, learn};
use wasmlsm_e2e::{Guest, Task, TempTree, paths, records, run, run_ok};

use crate::{auditable_guests, task_with_data};

#[test]
fn a_learned_policy_allows_the_same_work_and_has_no_unneeded_right() {
    for &guest in auditable_guests() {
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
