//! Fuzzes the rule grammar. Every rule that parses must print as text that parses to the same rule.

#![no_main]

use std::fmt::Debug;

use wasmlsm_policy::Policy;
use wasmlsm_policy::rule::{DevRule, FileRule, IpcRule, NetRule, Rule, parse_list};

fn assert_round_trip<R: Rule + PartialEq + Debug>(text: &str) {
    for (rule, _) in parse_list::<R>(text).into_iter().flatten() {
        let printed = rule.to_string();
        let again =
            parse_list::<R>(&printed).into_iter().map(|parsed| parsed.map(|(rule, _)| rule));
        assert_eq!(Vec::from_iter(again), [Ok(rule)], "{printed:?}");
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    assert_round_trip::<FileRule>(text);
    assert_round_trip::<NetRule>(text);
    assert_round_trip::<DevRule>(text);
    assert_round_trip::<IpcRule>(text);
    for kind in ["fs", "net", "dev", "ipc"] {
        let key = format!("wasmlsm.io/{kind}-allow");
        if let Err(errors) = Policy::from_annotations([(&*key, text)], None) {
            wasmlsm_fuzz::assert_printable(&errors);
        }
    }
});
