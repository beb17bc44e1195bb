//! The locked application, its variables, and the settings in a task's environment.

use std::sync::{Barrier, Mutex};

use serde_json::{Value, json};
use wasmlsm_policy::Policy;
use wasmlsm_spin::{DEFAULT_LISTEN, Image};

use crate::{APPLICATION, Store, assert_fails, digest, load, locked};

fn with_variables() -> Value {
    let mut app = locked();
    app["variables"] = json!({
        "api_host": { "default": "a.test" },
        "extra": { "default": "" },
        "token": { "secret": true },
    });
    app["components"][0]["config"] = json!({ "header": "{{token}} for {{ api_host }} }}" });
    app["components"][0]["metadata"]["allowed_outbound_hosts"] =
        json!(["https://{{ api_host }}", "https://{{ extra }}", "{{ extra }}"]);
    app
}

#[test]
fn a_variable_comes_from_the_environment_or_its_default_and_is_expanded_once() {
    let app = load(&with_variables(), &["SPIN_VARIABLE_TOKEN={{ extra }}=", "API_HOST=x"]).unwrap();
    assert_eq!(app.components[0].variables["header"], "{{ extra }}= for a.test }}");
    assert!(app.components[1].variables.is_empty() && app.components[0].environment.is_empty());
    assert!(!format!("{app:?}").contains("a.test }}"));

    let environment = ["SPIN_VARIABLE_TOKEN=", "SPIN_VARIABLE_API_HOST=b.test:8443"];
    let rules = load(&with_variables(), &environment).unwrap().outbound_rules();
    assert_eq!(Vec::from_iter(rules.iter().map(ToString::to_string)), ["connect tcp b.test:8443"]);
}

#[test]
fn an_error_about_a_variable_never_shows_its_value() {
    assert_fails(load(&with_variables(), &[]), r#"no value; set "SPIN_VARIABLE_TOKEN""#);
    let environment = ["SPIN_VARIABLE_TOKEN=t", "SPIN_VARIABLE_API_HOST=hunter2/x"];
    let error = assert_fails(load(&with_variables(), &environment), "https://{{ api_host }}");
    assert!(!error.contains("hunter2"));
}

#[test]
fn what_wasmlsm_lacks_and_what_is_inconsistent_is_refused_by_name() {
    let many = |count, item: &Value| json!(vec![item; count]);
    let component = |key: &str, value: Value| (format!("components/0/{key}"), value);
    let list = |key: &str, value: Value| component("metadata", json!({ key: value }));
    let top = |key: &str, value: Value| (key.to_owned(), value);
    let table = [
        (top("triggers/0/trigger_type", json!("redis")), r#"trigger of type "redis""#),
        (top("triggers", json!([])), "no HTTP trigger"),
        (top("triggers/0/trigger_config", json!({ "component": "c" })), "does not exist"),
        (top("triggers", many(1025, &locked()["triggers"][0])), "1025 triggers"),
        (top("components", many(129, &locked()["components"][0])), "129 components"),
        (top("components", json!(7)), "cannot be read"),
        (top("spin_lock_version", json!(2)), "has version 2"),
        (top("must_understand", json!(["quotas"])), r#"needs "quotas""#),
        (top("host_requirements", json!({ "gpu": "required" })), r#"feature "gpu""#),
        (top("variables", json!({ "Upper": {} })), "not a variable's name"),
        (list("databases", json!(["default"])), "`a`: it lists `sqlite_databases`"),
        (list("ai_models", json!(["llama2-chat"])), "`a`: it lists `ai_models`"),
        (list("allowed_outbound_hosts", json!([""])), "no scheme"),
        (list("allowed_outbound_hosts", many(1025, &json!("http://a"))), "over 1024"),
        (component("id", json!("../b")), "not a component's id"),
        (component("id", json!("b")), "two components"),
        (component("dependencies", json!({ "a:b/c": {} })), "not composed"),
        (component("env", json!({ "A=B": "" })), "is not valid"),
        (component("config", json!({ "v": "{{ none }}" })), r#"no variable "none""#),
        (component("config", json!({ "v": "{{ none" })), "has no `}}`"),
    ];
    for ((path, value), cause) in table {
        let mut app = locked();
        *path.split('/').fold(&mut app, |node, key| match key.parse::<usize>() {
            Ok(index) => &mut node[index],
            Err(_) => &mut node[key],
        }) = value;
        assert_fails(load(&app, &[]), cause);
    }
    let mut app = locked();
    app["host_requirements"] = json!({ "gpu": "optional", "local_service_chaining": "required" });
    assert_eq!(load(&app, &[]).unwrap().components.len(), 2);
}

#[test]
fn templates_cannot_expand_without_bound() {
    let mut app = locked();
    app["variables"] = json!({ "v": { "default": "x".repeat(1 << 20) } });
    app["components"][0]["config"] = json!({ "v": "{{v}}".repeat(16) });
    assert_eq!(load(&app, &[]).unwrap().components[0].variables["v"].len(), 16 << 20);
    app["components"][1]["config"] = json!({ "v": "{{v}}" });
    assert_fails(load(&app, &[]), "expand to over 16 MiB");
}

#[test]
fn json_that_would_take_far_more_memory_than_its_text_is_refused() {
    let open = |padding: Value| {
        let mut app = locked();
        app["triggers"][0]["trigger_config"]["padding"] = padding;
        Store::of(&app).open()
    };
    assert_fails(open(vec![json!({}); 65_536].into()), "limit of 65536 JSON objects");
    assert_fails(open(json!(["\\", vec![0; 500_000]])), "500000 values");
    open(format!("\"{}", "{[,".repeat(500_000)).into()).unwrap();
}

#[test]
fn the_requested_policy_has_the_values_that_the_images_environment_gives_to_variables() {
    let store = Store::of(&with_variables());
    for key in ["Env", "ENV"] {
        let config = json!({ "config": { key: ["SPIN_VARIABLE_API_HOST=*"] } });
        let image = Image::open(store.layers.clone(), &config, &store).unwrap();
        let rules = image.load_with_defaults().unwrap().outbound_rules();
        assert_eq!(Vec::from_iter(rules.iter().map(ToString::to_string)), ["connect tcp *:443"]);
    }
}

#[test]
fn only_the_retained_components_count() {
    let mut app = locked();
    app["triggers"][1]["trigger_type"] = "redis".into();
    app["components"][1]["metadata"] = json!({ "allowed_outbound_hosts": ["https://*"] });
    let retained = load(&app, &["SPIN_COMPONENTS_TO_RETAIN=a,"]).unwrap();
    assert_eq!((retained.components.len(), retained.triggers.len()), (1, 1));
    assert_eq!(retained.outbound_rules(), []);
    assert_fails(load(&app, &["SPIN_COMPONENTS_TO_RETAIN=a,c"]), r#""c", which does not exist"#);
    app["components"][0]["metadata"] =
        json!({ "allowed_outbound_hosts": ["http://b.spin.internal"] });
    assert_fails(load(&app, &["SPIN_COMPONENTS_TO_RETAIN=a"]), "may call the component `b`");
}

#[test]
fn the_environment_sets_the_address_and_the_memory_of_an_instance() {
    let listen = |pair| load(&locked(), &[pair]).map(|app| app.listen);
    assert_eq!(listen("OTHER=1").unwrap(), DEFAULT_LISTEN);
    assert_eq!(listen("SPIN_HTTP_LISTEN_ADDR=[::]:81").unwrap().to_string(), "[::]:81");
    assert_eq!(listen("SPIN_HTTP_LISTEN_ADDR=localhost:82").unwrap().to_string(), "127.0.0.1:82");
    assert_fails(listen("SPIN_HTTP_LISTEN_ADDR=80"), "is not an address");

    let memory = |value, annotated| {
        let mut policy = Policy::default();
        policy.http.memory = annotated;
        load(&locked(), &[&format!("SPIN_MAX_INSTANCE_MEMORY={value}")])?.restrict(&mut policy)?;
        anyhow::Ok(policy.http.memory)
    };
    assert_eq!(memory("40000000", None).unwrap(), Some(40_000_000));
    assert_eq!(memory("40000000", Some(1 << 20)).unwrap(), Some(1 << 20));
    assert_fails(memory("1", None), "SPIN_MAX_INSTANCE_MEMORY");
    assert_fails(memory("lots", None), "not a number of bytes");
}

#[test]
fn a_layer_must_be_there_with_its_digest_and_size() {
    let mut store = Store::of(&locked()).with("application/wasm", b"a");
    let (image, app) = (store.open().unwrap(), load(&locked(), &[]).unwrap());
    assert_eq!(image.read_wasm(&app.components[0].digest, &store).unwrap(), b"a");
    assert_fails(image.check_wasm(&app.components[1].digest, &store), "missing from the image");
    store.blobs.insert(digest(b"a"), b"x".into());
    assert_fails(image.read_wasm(&app.components[0].digest, &store), "wrong digest");
    store.blobs.remove(&digest(b"a"));
    assert_fails(image.check_wasm(&app.components[0].digest, &store), "is missing; pull");

    let labels = json!({ "config": { "Labels": { "com.fermyon.spin.lockedAppDigest": "other" } } });
    assert_fails(Image::open(store.layers.clone(), &labels, &store), "is not the digest");
    for (size, cause) in [(1, "the size"), (17 << 20, "limit of 16 MiB"), (5 << 30, "of 4 GiB")] {
        store.layers[0].size = size;
        assert_fails(store.open(), cause);
    }
    assert_fails(Store::of(&locked()).with(APPLICATION, b"{}").open(), "exactly one");
}

#[test]
fn distinct_components_compile_at_the_same_time_and_equal_ones_once() {
    let mut app = load(&locked(), &[]).unwrap();
    app.components.push(app.components[0].clone());
    let (both_running, calls) = (Barrier::new(2), Mutex::new(0));
    let compiled = app.compile_each(4, |component| {
        *calls.lock().unwrap() += 1;
        both_running.wait();
        Ok(component.id.clone())
    });
    assert_eq!(compiled.unwrap()[&digest(b"b")], "b");
    assert_eq!(calls.into_inner().unwrap(), 2);
    assert_fails(
        app.compile_each(1, |_| anyhow::Result::<()>::Err(anyhow::anyhow!("no"))),
        "`: no",
    );
}
