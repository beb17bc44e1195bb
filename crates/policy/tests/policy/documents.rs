//! Parsing policy documents in each format and encoding.

use wasmlsm_policy::Policy;
use wasmlsm_policy::document::{self, Format};

use crate::{assert_refused, texts};

const YAML: &str = r#"version: 1
name: web
allow:
  fs: ["/srv:ro", "/var/lög:rw"]
  net: connect tcp 10.0.0.0/8:5432
deny:
  dev: [null]
capabilities: [CAP_CHOWN, net_bind_service]
"#;

fn read(bytes: &[u8], format: Format) -> Result<Policy, String> {
    let text = document::decode("p", bytes).map_err(|errors| errors.to_string())?;
    document::parse("p", &text, format, None).map_err(|errors| errors.to_string())
}

fn yaml(text: &str) -> Result<Policy, String> {
    read(text.as_bytes(), Format::Yaml)
}

#[test]
fn yaml_json_and_toml_give_the_same_policy() {
    let expected = yaml(YAML).unwrap();
    assert_eq!(texts(&expected.allow.fs), ["/srv:ro", "/var/lög:rw"]);
    assert_eq!(texts(&expected.deny.dev), ["null"]);
    assert_eq!(expected.capabilities.unwrap().0, 1 | 1 << 10);

    let json = "{\n\t\"version\":1,\"name\":\"web\",\n\t\"allow\":{\"fs\":[\"\\/srv:ro\",\
        \"/var/l\\u00f6g:rw\"],\"net\":[\"connect tcp 10.0.0.0/8:5432\"]},\n\t\"deny\":\
        {\"dev\":[\"null\"]},\"capabilities\":[\"CHOWN\",\"NET_BIND_SERVICE\"]}";
    assert_eq!(yaml(json).unwrap(), expected);
    let toml = "version = 1\nname = 'web'\ncapabilities = ['CHOWN', 'NET_BIND_SERVICE']\n\
        [allow]\nfs = ['/srv:ro', '/var/lög:rw']\nnet = ['connect tcp 10.0.0.0/8:5432']\n\
        [deny]\ndev = 'null'\n";
    assert_eq!(read(toml.as_bytes(), Format::Toml).unwrap(), expected);
}

#[test]
fn byte_order_marks_crlf_and_utf16_give_the_same_policy() {
    let with_bom = format!("\u{feff}# a comment\n---\n{YAML}").replace('\n', "\r\n");
    let utf16_le: Vec<_> = with_bom.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let utf16_be: Vec<_> = with_bom.encode_utf16().flat_map(u16::to_be_bytes).collect();
    for bytes in [with_bom.as_bytes(), &utf16_le, &utf16_be] {
        assert_eq!(read(bytes, Format::Yaml), yaml(YAML));
    }
    assert_refused(read(b"name: l\xf6g", Format::Yaml), "p:1:8: this is not UTF-8");
}

#[test]
fn errors_have_their_line_and_column() {
    for (text, expected) in [
        ("version: 1\nalow: {}", "p:2:1: unknown key `alow`; did you mean `allow`?"),
        ("allow:\n  fs: ['/ö:R', '/b:Q']", "p:2:20: unknown flag `Q`"),
        ("allow:\n  fs:\n    - /a: ro", "expected a rule"),
        ("allow: [fs]", "p:1:8: expected keys and values"),
        ("allow: {fs: ['/a:rw', '/a/b:ro']}", "p:1:24: `/a/b:ro` takes nothing away"),
        ("version: 2", "version 1 only"),
        ("capabilities: [NET_ADMNI]", "did you mean `NET_ADMIN`?"),
        ("deny: {}\ndeny: {}", "p:2:1: duplicate"),
        ("deny: {}\n---\nallow: {}", "document"),
        ("# nothing", "the document is empty"),
    ] {
        assert_refused(yaml(text), expected);
    }
    assert_refused(read(b"[allow]\nfs = ['/a:Q']", Format::Toml), "p:2:11: unknown flag");
    assert_refused(read(b"[allow\n", Format::Toml), "p:1:7:");
}

#[test]
fn the_published_schema_has_exactly_the_keys_that_the_parser_accepts() {
    let schema: serde_json::Value =
        serde_json::from_str(include_str!("../../../../policies/schema.json")).unwrap();
    for (object, keys) in
        [(&schema, &document::KEYS[..]), (&schema["$defs"]["rules"], &document::RULE_KEYS[..])]
    {
        let mut published: Vec<_> = object["properties"].as_object().unwrap().keys().collect();
        let mut keys = keys.to_vec();
        published.sort();
        keys.sort();
        assert_eq!(published, keys);
        assert_eq!(object["additionalProperties"], false);
    }
    for (key, property) in schema["$defs"]["rules"]["properties"].as_object().unwrap() {
        let example = serde_json::json!({"allow": {key: property["examples"][0]}});
        assert!(!yaml(&example.to_string()).unwrap().allow.is_empty());
    }
}
