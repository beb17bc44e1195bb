//! Fuzzes the decoding and parsing of policy documents and of the node's configuration.

#![no_main]

use wasmlsm_fuzz::{assert_printable, assert_survives_saving};
use wasmlsm_policy::BuiltIn;
use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::node::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = document::decode("p", bytes).inspect_err(assert_printable) else { return };
    for (format, style) in [(Format::Yaml, Style::Yaml), (Format::Toml, Style::Toml)] {
        let Ok(policy) = document::parse("p", &text, format, None).inspect_err(assert_printable)
        else {
            continue;
        };
        assert_survives_saving(&policy);
        // `wasmlsm policy add` saves a document in this way. Keeping the comments must not change
        // the rules.
        let plain = document::write(&policy, style);
        let edited = document::keep_comments(&text, &plain, format);
        let again = document::parse("p", &edited, format, None).expect(&edited);
        assert_eq!(document::write(&again, style), plain);
    }
    let _ = Config::parse("p", &text, &BuiltIn).inspect_err(assert_printable);
});
