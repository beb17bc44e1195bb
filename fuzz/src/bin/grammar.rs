//! A rule that parses prints as text that parses to the same rule.

#![no_main]

use std::fmt::Debug;

use wasmlsm_policy::Policy;
use wasmlsm_policy::rule::{DevRule, FileRule, IpcRule, NetRule, Rule, parse_list};

fn prints_and_parses_back<R: Rule + PartialEq + Debug>(text: &str) {
    for (rule, _) in parse_list::<R>(text).into_iter().flatten() {
        let printed = rule.to_string();
        let again = parse_list::<R>(&printed).into_iter().map(|own| own.map(|(rule, _)| rule));
        assert_eq!(Vec::from_iter(again), [Ok(rule)], "{printed:?}");
    }
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    prints_and_parses_back::<FileRule>(text);
    prints_and_parses_back::<NetRule>(text);
    prints_and_parses_back::<DevRule>(text);
    prints_and_parses_back::<IpcRule>(text);
    for kind in ["fs", "net", "dev", "ipc"] {
        let key = format!("wasmlsm.io/{kind}-allow");
        if let Err(errors) = Policy::from_annotations([(&*key, text)], None) {
            wasmlsm_fuzz::can_be_shown(&errors);
        }
    }
});
