//! `wasmlsm convert`, for Dmng, BPFContain and landlockconfig policies.

use serde_json::{Value, json};

use crate::{CommandOutput, temp_dir_with, wasmlsm};

fn convert(tool: &str, name: &str, text: &str, flags: &[&str]) -> CommandOutput {
    wasmlsm(
        temp_dir_with(&[(name, text)]).path(),
        &[&["convert", "--from", tool, name], flags].concat(),
    )
}

fn policy(tool: &str, name: &str, text: &str) -> Value {
    let document = convert(tool, name, text, &[]);
    wasmlsm(temp_dir_with(&[("p.yaml", document.ok())]).path(), &["check", "p.yaml"]).ok();
    serde_json::from_str::<Value>(convert(tool, name, text, &["--json"]).ok()).unwrap()["policy"]
        .take()
}

#[test]
fn dmng_lists_become_rules_and_the_name_flag_selects_a_policy() {
    let first_policy =
        r#"{"policy_name": "a", "read": ["/in", "lib"], "write": ["/out"], "exec": ["/bin/x"]}"#;
    let converted = policy("dmng", "p.json", &format!(r#"{{"policies": [{first_policy}]}}"#));
    assert_eq!(converted["allow"]["fs"], json!(["/in:ro", "lib:ro", "/out:write", "/bin/x:X"]));
    let two_policies = format!(r#"{{"policies": [{first_policy}, {{"policy_name": "b"}}]}}"#);
    convert("dmng", "p.json", &two_policies, &[]).fails("pick one with `--name`: a, b");
    assert_eq!(
        convert("dmng", "p.json", &two_policies, &["--name", "b"]).ok(),
        "version: 1\nname: \"b\"\n"
    );
}

#[test]
fn bpfcontain_rules_are_converted() {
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
fn bpfcontain_taint_rules_end_a_startup_phase_that_allows_everything() {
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
fn unconvertible_rules_are_listed_by_line_and_fail_without_leave_out() {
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
fn landlockconfig_json_and_toml_give_the_same_policy() {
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
