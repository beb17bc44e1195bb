//! Compares user namespaces and idmapped mounts.

use serde_json::{Value, json};
use wasmlsm_e2e::differential::Comparison;
use wasmlsm_e2e::{RUNTIME, TempTree, node, run_ok};

use crate::spec::Spec;

fn mappings() -> Value {
    json!([
        { "containerID": 0, "hostID": 100_000, "size": 1000 },
        { "containerID": 1000, "hostID": 300_000, "size": 64_536 },
    ])
}

fn in_user_namespace(spec: Spec) -> Spec {
    spec.push("/linux/namespaces", json!({ "type": "user" }))
        .set("/linux/uidMappings", mappings())
        .set("/linux/gidMappings", mappings())
}

#[test]
fn a_user_namespace_has_its_mappings_and_its_volumes() {
    // Only the node's root user can reach these volumes, so they must be opened outside the user
    // namespace.
    let data = TempTree::new("plain/a=1 mapped/a=2");
    run_ok(&format!("chmod 700 {}", data.root().display()));
    let commands = ["stat -c '%n %u:%g' /plain/a /mapped/a", "touch /mapped/new"];
    let with_volumes = |options| {
        Spec::observing(&commands).mount("bind", data.path("plain"), "/plain", "rbind").mount(
            "bind",
            data.path("mapped"),
            "/mapped",
            options,
        )
    };
    let mut explicit = with_volumes("rbind");
    let last = explicit.json["mounts"].as_array_mut().unwrap().last_mut().unwrap();
    (last["uidMappings"], last["gidMappings"]) = (mappings(), mappings());
    let spec = in_user_namespace(with_volumes("rbind,idmap")).set("/process/cwd", json!("/new"));

    let mut comparison = Comparison::default();
    let expected =
        ["uid_map 1000 300000", "/plain/a 65534:65534", "/mapped/a 0:0", "new: status 0"];
    comparison.runs("implied mappings", &spec.run(), &expected);
    comparison.runs("exec", &spec.exec("", &[&["/observe"], &commands[..]].concat()), &expected);
    comparison.runs("explicit mappings", &in_user_namespace(explicit.clone()).run(), &expected);
    comparison.runs("no user namespace", &explicit.run(), &["/mapped/a 100000:100000"]);
    comparison.assert_same();
    node::assert_clean();
}

#[test]
fn a_task_in_a_user_namespace_is_still_confined() {
    let data = TempTree::new("a=1 b=2 out/");
    for program in ["/probe", "/probe.wasm"] {
        let work = json!([
            program,
            "read /data/a",
            "read /data/b",
            "replace /data/a x",
            "mkdir /data/out/new",
            "rmdir /data/out/new"
        ]);
        let spec = in_user_namespace(Spec::observing(&[]))
            .mount("bind", data.root(), "/data", "rbind,idmap")
            .set("/process/args", work)
            .set("/annotations", json!({ "wasmlsm.io/fs-allow": "/data/a:R; /data/out:rw" }));
        assert_eq!(
            spec.run_under(RUNTIME).ok().replace("EROFS", "EACCES"),
            "ok 1\nEACCES\nEACCES\nok\nok"
        );
    }
}
