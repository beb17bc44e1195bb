//! Whatever a converter accepts becomes a document that can be used.

#![no_main]

use wasmlsm_policy::convert::{Tool, convert};
use wasmlsm_policy::document::Format;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for tool in [Tool::Dmng, Tool::BpfContain, Tool::LandlockConfig] {
        for format in [Format::Yaml, Format::Toml] {
            match convert(tool, "p", text, format, None) {
                Ok(converted) => wasmlsm_fuzz::survives_saving(&converted.policy),
                Err(errors) => wasmlsm_fuzz::can_be_shown(&errors),
            }
        }
    }
});
