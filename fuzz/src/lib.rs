//! The properties that the fuzz targets check for every policy and every error, whichever parser
//! produced it.

use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::{Diagnostics, Policy, printable};

/// Asserts that `policy`, written in each syntax, parses again and is then written identically.
pub fn assert_survives_saving(policy: &Policy) {
    for (style, format) in
        [(Style::Yaml, Format::Yaml), (Style::Json, Format::Yaml), (Style::Toml, Format::Toml)]
    {
        let text = document::write(policy, style);
        let again = document::parse("saved", &text, format, None)
            .unwrap_or_else(|errors| panic!("{errors}\n{text}"));
        assert_eq!(document::write(&again, style), text);
    }
}

/// Asserts that `errors` can be rendered, and that their one-line form has no character that a
/// terminal would interpret.
pub fn assert_printable(errors: &Diagnostics) {
    assert!(!errors.0.is_empty());
    errors.0.iter().take(5).for_each(|error| assert!(error.underlined().contains("error")));
    assert_eq!(printable(&errors.to_string()), errors.to_string());
}
