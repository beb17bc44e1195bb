//! Policy documents and the node's configuration, from their bytes on.

#![no_main]

use wasmlsm_fuzz::{can_be_shown, survives_saving};
use wasmlsm_policy::BuiltIn;
use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::node::Config;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(text) = document::decode("p", bytes).inspect_err(can_be_shown) else { return };
    for (format, style) in [(Format::Yaml, Style::Yaml), (Format::Toml, Style::Toml)] {
        let Ok(policy) = document::parse("p", &text, format, None).inspect_err(can_be_shown) else {
            continue;
        };
        survives_saving(&policy);
        // What `wasmlsm policy add` saves.
        let plain = document::write(&policy, style);
        let edited = document::keep_comments(&text, &plain, format);
        let again = document::parse("p", &edited, format, None).expect(&edited);
        assert_eq!(document::write(&again, style), plain);
    }
    let _ = Config::parse("p", &text, &BuiltIn).inspect_err(can_be_shown);
});
