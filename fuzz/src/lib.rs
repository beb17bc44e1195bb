//! What must hold of any policy and any error, whichever reader gave it.

use wasmlsm_policy::document::{self, Format, Style};
use wasmlsm_policy::{Diagnostics, Policy, printable};

/// It is written as a document that reads back as the same document.
pub fn survives_saving(policy: &Policy) {
    for (style, format) in
        [(Style::Yaml, Format::Yaml), (Style::Json, Format::Yaml), (Style::Toml, Format::Toml)]
    {
        let text = document::write(policy, style);
        let again = document::parse("saved", &text, format, None)
            .unwrap_or_else(|errors| panic!("{errors}\n{text}"));
        assert_eq!(document::write(&again, style), text);
    }
}

/// They can be shown, and their short form is one line that a terminal does not act on.
pub fn can_be_shown(errors: &Diagnostics) {
    assert!(!errors.0.is_empty());
    errors.0.iter().take(5).for_each(|error| assert!(error.underlined().contains("error")));
    assert_eq!(printable(&errors.to_string()), errors.to_string());
}
