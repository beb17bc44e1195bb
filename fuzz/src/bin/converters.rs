//! Fuzzes the converters. Every input that a converter accepts must give a valid policy document.

#![no_main]

use wasmlsm_policy::convert::{Tool, convert};
use wasmlsm_policy::document::Format;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for tool in [Tool::Dmng, Tool::BpfContain, Tool::LandlockConfig] {
        for format in [Format::Yaml, Format::Toml] {
            match convert(tool, "p", text, format, None) {
                Ok(converted) => wasmlsm_fuzz::assert_survives_saving(&converted.policy),
                Err(errors) => wasmlsm_fuzz::assert_printable(&errors),
            }
        }
    }
});
