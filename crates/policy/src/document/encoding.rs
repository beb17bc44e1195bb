//! Decodes a policy file in any of the encodings in which editors save text.

use crate::Diagnostics;
use crate::diagnostic::Source;
use crate::rule::ParseError;

/// Decodes `bytes` from UTF-8 or UTF-16, with or without a byte order mark. Errors refer to the
/// file as `name`.
pub fn decode(name: &str, bytes: &[u8]) -> Result<String, Diagnostics> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks();
        let units: Vec<_> = pairs.iter().copied().map(unit).collect();
        String::from_utf16(&units).ok().filter(|_| rest.is_empty())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(bytes, u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec()).ok(),
    };
    match text {
        Some(text) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        None => {
            let offset = bytes.utf8_chunks().next().map_or(0, |chunk| chunk.valid().len());
            let error = ParseError::new(
                offset..offset + 3,
                "this is not UTF-8 text",
                "save the file as UTF-8",
            );
            let source = Source::new(name, String::from_utf8_lossy(bytes));
            Err(Diagnostics(vec![error.within(&source)]))
        }
    }
}
