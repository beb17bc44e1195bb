use serde_json::{Value, json};

use crate::{Said, folder, wasmlsm};

fn convert(tool: &str, name: &str, text: &str, flags: &[&str]) -> Said {
    wasmlsm(folder(&[(name, text)]).path(), &[&["convert", "--from", tool, name], flags].concat())
}

fn policy(tool: &str, name: &str, text: &str) -> Value {
    let document = convert(tool, name, text, &[]);
    wasmlsm(folder(&[("p.yaml", document.ok())]).path(), &["check", "p.yaml"]).ok();
    serde_json::from_str::<Value>(convert(tool, name, text, &["--json"]).ok()).unwrap()["policy"]
        .take()
}

#[test]
fn dmngs_three_lists_become_rules_and_one_of_several_policies_is_picked() {
    let one =
        r#"{"policy_name": "a", "read": ["/in", "lib"], "write": ["/out"], "exec": ["/bin/x"]}"#;
    let converted = policy("dmng", "p.json", &format!(r#"{{"policies": [{one}]}}"#));
    assert_eq!(converted["allow"]["fs"], json!(["/in:ro", "lib:ro", "/out:write", "/bin/x:X"]));
    let two = format!(r#"{{"policies": [{one}, {{"policy_name": "b"}}]}}"#);
    convert("dmng", "p.json", &two, &[]).fails("pick one with `--name`: a, b");
    assert_eq!(convert("dmng", "p.json", &two, &["--name", "b"]).ok(), "version: 1\nname: \"b\"\n");
}

#[test]
fn bpfcontains_rules_become_ours() {
    let text = "
name: web
allow:
  - file: {pathname: /etc/web/*.conf, access: r}
  - fs: {path: /srv, access: readOnly}
  - dev: null
  - net: [server, send, recv]
  - signal: {to: db, signals: [sigHup]}
  - capability: [netBindService]
restrictions:
  - file: {path: /srv/key, access: any}";
    let allow = json!({ "fs": ["?/etc/web/*.conf:R", "?/srv:ro"], "net": ["bind any *:*"], "dev": ["null"], "ipc": ["signal db HUP"] });
    let expected = json!({ "version": 1, "name": "web", "allow": allow, "deny": { "fs": ["?/srv/key:*"] }, "capabilities": ["NET_BIND_SERVICE"] });
    assert_eq!(policy("bpfcontain", "p.yml", text), expected);
}

#[test]
fn bpfcontains_taint_ends_a_start_in_which_all_is_allowed() {
    let text = "name = 'a'\ndefaultTaint = false\n[[taint]]\nnet = 'server'\n[[allow]]\nfile = {path = '/a', access = 'r'}";
    let converted = policy("bpfcontain", "p.toml", text);
    assert_eq!(converted["taint"], json!({ "net": ["bind any *:*"] }));
    assert_eq!(
        [&converted["startup"]["fs"], &converted["allow"]["fs"]],
        [&json!(["/:*"]), &json!(["?/a:R"])]
    );
    assert_eq!(
        policy("bpfcontain", "p.toml", &text.replace("false", "true"))["startup"],
        Value::Null
    );
}

#[test]
fn what_has_no_equal_is_listed_with_its_line_and_fails_unless_it_is_left_out() {
    let text = "name: a\ndefaultTaint: false\ntaint:\n  - dev: tty\nallow:\n  - net: client\n  - file: {path: /a, access: r}";
    let refused = convert("bpfcontain", "p.yaml", text, &[]);
    assert_eq!(refused.fails("p.yaml:4:5").fails("p.yaml:6:10").fails("--leave-out").stdout, "");
    let rest = convert("bpfcontain", "p.yaml", text, &["--leave-out"]);
    assert!(
        rest.ok().contains("?/a:R") && !rest.ok().contains("startup") && !rest.ok().contains("net"),
        "{rest:?}"
    );
    assert_eq!(rest.stderr.matches("left out: ").count(), 2);
}

#[test]
fn landlockconfig_says_the_same_in_json_and_in_toml() {
    let json = r#"{"abi": 5, "variable": [{"name": "v", "literal": ["a", "b"]}],
        "pathBeneath": [{"allowedAccess": ["read_file", "read_dir"], "parent": ["/srv/${v}"]}],
        "netPort": [{"allowedAccess": ["connect_tcp"], "port": [443]}]}"#;
    let toml = "abi = 5\n[[variable]]\nname = 'v'\nliteral = ['a', 'b']\n[[path_beneath]]\n\
        allowed_access = ['read_file', 'read_dir']\nparent = ['/srv/${v}']\n[[net_port]]\nallowed_access = ['connect_tcp']\nport = [443]";
    let allow = json!({ "fs": ["/srv/a:ro", "/srv/b:ro"], "net": ["connect tcp *:443"] });
    assert_eq!(policy("landlockconfig", "p.json", json)["allow"], allow);
    assert_eq!(policy("landlockconfig", "p.toml", toml)["allow"], allow);
    convert("landlockconfig", "p.json", &json.replace("read_dir", "read_dri"), &[])
        .fails("did you mean `read_dir`?");
}
