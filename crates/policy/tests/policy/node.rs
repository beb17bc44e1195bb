//! The node's configuration, and the ceilings that it applies to a task.

use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::node::{CompileBudget, Config};
use wasmlsm_policy::{Diagnostics, Library, Policy, Request};

/// A library with one policy, which is called `top`.
struct OnePolicy(&'static str);

impl Library for OnePolicy {
    fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics> {
        (name == "top").then(|| document::parse("top", self.0, Format::Yaml, None)).transpose()
    }

    fn names(&self) -> Vec<String> {
        vec!["top".into()]
    }
}

/// Admits a task with one annotation on a node whose ceiling is the document `ceiling`.
fn admit_under_ceiling(ceiling: &'static str, key: &str, value: &str) -> Result<Policy, String> {
    let config = Config::parse("config", "ceiling = 'top'", &OnePolicy(ceiling)).unwrap();
    let request =
        Request::parse([(&*format!("wasmlsm.io/{key}"), value)], None, &OnePolicy(ceiling))
            .unwrap();
    config.admit(request, None).map_err(|refusal| refusal.to_string())
}

#[test]
fn a_rule_must_lie_within_the_ceiling() {
    let ceiling = "
allow:
  net: ['connect tcp 10.0.0.0/8:80-90', 'connect tcp 10.0.0.0/8:91', 'connect any *.corp.example:443', 'bind udp *:*']
  dev: ['c 10:* r', random]
  ipc: ['unix db', 'signal * TERM,HUP']
deny: {net: ['connect any 10.9.0.0/16:*']}";
    for (key, within, exceeding) in [
        ("net-allow", "connect tcp 10.1.0.0/16:85-91", "connect tcp 10.1.0.0/16:85-92"),
        ("net-allow", "connect tcp 10.0.0.0/8:80", "connect tcp 10.0.0.0/7:80"),
        ("net-allow", "connect tcp 10.8.0.1:80", "connect tcp 10.9.0.1:80"),
        ("net-allow", "connect any *.a.corp.example:443", "connect tcp corp.example:443"),
        ("net-allow", "connect udp a.corp.example:443", "connect tcp a.corp.example:80"),
        ("net-allow", "bind udp 127.0.0.1:53", "bind any 127.0.0.1:53"),
        ("dev-allow", "c 10:200 r", "c 10:200"),
        ("dev-allow", "c 1:8", "c 1:*"),
        ("ipc-allow", "unix db", "unix"),
        ("ipc-allow", "signal web HUP", "signal web"),
    ] {
        assert!(admit_under_ceiling(ceiling, key, within).is_ok(), "{within}");
        assert!(
            admit_under_ceiling(ceiling, key, exceeding)
                .unwrap_err()
                .contains("above this node's ceiling `top`"),
            "{exceeding}"
        );
    }
}

#[test]
fn http_listen_must_lie_within_the_ceiling() {
    let ceiling = "
allow: {net: ['bind tcp 127.0.0.0/8:9000', 'bind tcp *:9100-9101', 'bind tcp [::]/0:9200',
  'connect tcp *:*', 'bind udp *:*']}
deny: {net: ['bind any *:9101']}";
    for (within, exceeding) in [
        ("127.0.0.1:9000", "127.0.0.1:9001"),
        ("localhost:9000", "0.0.0.0:9000"),
        ("[::ffff:127.0.0.1]:9000", "*:9000"),
        ("*:9100", "*:9101"),
        ("[::1]:9200", "[::]:9200"),
    ] {
        let admitted = admit_under_ceiling(ceiling, "http-listen", within).unwrap();
        assert!(admitted.allow.net.is_empty(), "the guest itself may bind {within}");
        let refused = admit_under_ceiling(ceiling, "http-listen", exceeding);
        crate::assert_refused(refused, "above this node's ceiling `top`; choose another address");
    }
}

#[test]
fn a_task_inherits_the_ceilings_restrictions_but_not_its_name_or_file_grants() {
    let ceiling = "{name: top, capabilities: [kill], allow: {fs: ['/a:ro'], ipc: ['unix db']}, deny: {fs: ['/b:*']}}";
    let policy =
        admit_under_ceiling(ceiling, "policy-inline", "capabilities: [kill, chown]").unwrap();
    assert_eq!((policy.name, policy.allow.fs.len(), policy.allow.ipc.len()), (None, 0, 1));
    assert_eq!(
        [policy.deny.fs[0].to_string(), policy.capabilities.unwrap().to_string()],
        ["?/b:*", "[KILL]"]
    );
}

#[test]
fn the_compile_budget_accepts_fractions_and_units() {
    let config = Config::parse(
        "c",
        "[compile]\ncpus = 0.25\nmemory = '1 GiB'\nconcurrency = 3",
        &OnePolicy(""),
    )
    .unwrap();
    assert_eq!(config.compile, CompileBudget { millicpus: 250, memory: 1 << 30, concurrency: 3 });
}

#[test]
fn an_invalid_setting_is_reported_with_its_position() {
    for (text, message) in [
        ("version = 2", "c:1:11: unknown version `2`"),
        ("native = 'no'", "c:1:10: unknown value `no`"),
        ("\nceiling = 'tpo'", "c:2:11: no policy is called `tpo`"),
        ("ceiling = 'top'", "has the relative path `data`"),
        ("[compile]\nmemory = 5", "c:2:10: invalid value"),
        ("[compile]\ncpus = -1", "c:2:8"),
        ("[compile]\nconcurrency = 0", "c:2:15"),
        ("[limits]\nhttp-timeout = 30", "c:2:16: this is not a duration"),
        ("[limits]\nhttp-concurrency = 0", "c:2:20: this is too small"),
        ("[limits]\nwasm-stak = '1Mi'", "did you mean `wasm-stack`?"),
        ("[cache]\ndir = 'cache'", "give an absolute path"),
        ("[cache]\nmax-size = 'much'", "c:2:12"),
        ("[logs]\nsize = '1GiB'", "unknown key `size`"),
        ("[namespaces.a]\ndefault-policy = 'none'", "unknown key `default-policy`"),
        ("[[exempt]]\nimage = 'debug:latest'\npolicy = 'none'", "give the image's digest"),
        ("[[exempt]]\npolicy = 'none'", "an exemption is incomplete"),
    ] {
        let error = Config::parse("c", text, &OnePolicy("allow: {fs: ['data:ro']}"))
            .unwrap_err()
            .to_string();
        assert!(error.contains(message), "{text}: {error}");
    }
}

#[test]
fn a_task_without_ipc_rules_inherits_those_that_both_ceilings_allow() {
    struct TwoCeilings;
    impl Library for TwoCeilings {
        fn find(&self, name: &str) -> Result<Option<Policy>, Diagnostics> {
            OnePolicy(if name == "wide" {
                "allow: {ipc: [unix, signal]}"
            } else {
                "allow: {ipc: [signal db]}"
            })
            .find("top")
        }
        fn names(&self) -> Vec<String> {
            Vec::new()
        }
    }
    let config =
        Config::parse("c", "ceiling = 'wide'\nnamespaces.a.ceiling = 'narrow'", &TwoCeilings)
            .unwrap();
    let request =
        Request::parse([(wasmlsm_policy::POD_NAMESPACE, "a")], None, &TwoCeilings).unwrap();
    assert_eq!(crate::texts(&config.admit(request, None).unwrap().allow.ipc), ["signal db"]);
}
