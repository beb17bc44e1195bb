//! Property tests: printed rules parse back unchanged, and no input makes the parser panic.

use std::fmt::Debug;
use std::path::Path;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use wasmlsm_policy::document::{self, Format};
use wasmlsm_policy::rule::{DevRule, FileRule, IpcRule, NetRule, Rule, RulePath, parse_list};
use wasmlsm_policy::{Policy, Rights};

fn parse<R: Rule>(value: &str) -> Vec<R> {
    parse_list(value).into_iter().map(|rule| rule.unwrap().0).collect()
}

fn assert_round_trip<R: Rule + PartialEq + Debug>(written: &[String]) {
    let rules = parse::<R>(&written.join(";"));
    assert_eq!(rules.len(), written.len());
    assert_eq!(parse::<R>(&crate::texts(&rules).join("\n")), rules);
}

fn rule_list(rule: impl Strategy<Value = String>) -> impl Strategy<Value = Vec<String>> {
    prop::collection::vec(rule, 1..4)
}

fn file_rule() -> impl Strategy<Value = String> {
    let quoted = "[^\0]{1,12}".prop_map(|path| serde_json::Value::from(path).to_string());
    let path = prop_oneof![r"[./a-z][a-zé*?/ \[\\.]{0,12}", quoted];
    let flags = r"(-?(R|w|x|RDir|MReg|d|DDir|Trunc|Refer|ro|rw|read|write|\*|append),){0,4}Ioctl";
    (r"\??", path, flags).prop_map(|(mark, path, flags)| format!("{mark}{path}:{flags}"))
}

fn net_rule() -> impl Strategy<Value = String> {
    let v4 = (any::<u32>(), 0..=32_u8)
        .prop_map(|(ip, bits)| ipnet::Ipv4Net::new(ip.into(), bits).unwrap().trunc().to_string());
    let v6 = (any::<u128>(), 0..=128_u8).prop_map(|(ip, bits)| {
        format!("[{}]", ipnet::Ipv6Net::new(ip.into(), bits).unwrap().trunc())
    });
    let ports = prop_oneof![r"\*", "[0-9]{1,4}", "[0-9]{1,2}-[1-5][0-9]{4}"];
    let by_address = ("(connect|bind) (tcp|udp|any)", prop_oneof![r"\*", v4, v6]);
    let by_name = ("connect (tcp|udp|any)", r"(\*\.)?([a-zA-Z0-9_-]{1,8}\.){0,3}[a-z]{2,5}\.?");
    (prop_oneof![by_address, by_name], ports)
        .prop_map(|((start, address), ports)| format!("{start} {address}:{ports}"))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn file_rules_print_and_parse_back(written in rule_list(file_rule())) {
        assert_round_trip::<FileRule>(&written);
    }

    #[test]
    fn network_rules_print_and_parse_back(written in rule_list(net_rule())) {
        assert_round_trip::<NetRule>(&written);
    }

    #[test]
    fn device_rules_print_and_parse_back(
        written in rule_list(r"(null|random|terminal|[cb] (\*|[0-9]{1,3}:(\*|[0-9]{1,5})))( r| w| rw)?")
    ) {
        assert_round_trip::<DevRule>(&written);
    }

    #[test]
    fn ipc_rules_print_and_parse_back(
        written in rule_list(r"(unix|sysv|mq|ptrace|all)( [a-z]{1,5})?|signal( [a-z]{1,5})?( HUP(,term|,4[0-9]){0,2})?")
    ) {
        assert_round_trip::<IpcRule>(&written);
    }

    #[test]
    fn a_suggested_rule_grants_exactly_the_given_rights_on_the_given_path(
        path in "/[^\0]{0,16}",
        bits in 1..=Rights::all().bits(),
    ) {
        let rights = Rights::from_bits(bits).unwrap();
        let rules = parse::<FileRule>(&FileRule::text_for(Path::new(&path), rights));
        prop_assert_eq!(rules.len(), 1);
        prop_assert_eq!(&rules[0].path, &RulePath::Literal(path));
        prop_assert_eq!(rules[0].rights(), rights);
    }

    #[test]
    fn any_input_gives_a_policy_or_printable_errors(
        key in "wasmlsm.io/((fs|net|dev|ipc)-allow|policy-inline)",
        value in r#"(allow: |fs: |connect tcp |signal |c |[-/:;,?*"\\\[\]{} \nR1é])*"#,
    ) {
        let results = [
            Policy::from_annotations([(key.as_str(), value.as_str())], None),
            document::parse("p", &value, Format::Toml, None),
        ];
        for errors in results.into_iter().filter_map(Result::err) {
            prop_assert!(errors.0.iter().all(|error| error.underlined().contains("error")));
            prop_assert!(!errors.to_string().contains('\n'));
        }
    }
}
