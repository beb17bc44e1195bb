//! Puts an image's text into messages. The image chooses its length, so it is cut short.

const MAX_SHOWN_CHARS: usize = 200;

fn shortened(text: &str) -> String {
    match text.char_indices().nth(MAX_SHOWN_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}

pub(crate) fn printable(text: &str) -> String {
    wasmlsm_policy::printable(&shortened(text))
}

pub(crate) fn quoted(text: &str) -> String {
    wasmlsm_policy::quoted(&shortened(text))
}
