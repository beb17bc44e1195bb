//! Errors in a policy. Each one says what is wrong, where it is, and what to write instead.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// The text of a policy input, with the name that errors use for it: a file name or an annotation
/// key.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Source {
    pub name: String,
    pub text: String,
}

impl Source {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), text: text.into() })
    }
}

/// An error message and its help, for a byte range of a text that the caller knows.
///
/// It becomes a [`Diagnostic`] when that text is attached.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ParseError {
    pub(crate) span: Range<usize>,
    pub(crate) message: String,
    pub(crate) help: String,
}

impl ParseError {
    pub(crate) fn new(
        span: Range<usize>,
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Self {
        Self { span, message: truncate_middle(message.into()), help: truncate_middle(help.into()) }
    }

    /// Attaches the text that the span refers to.
    pub(crate) fn within(self, source: &Arc<Source>) -> Diagnostic {
        Diagnostic { source: source.clone(), error: self }
    }
}

/// Cuts the middle out of a very long message. Messages quote the input, in which one word may be
/// megabytes long.
fn truncate_middle(mut text: String) -> String {
    const KEPT_BYTES: usize = 2500;
    if text.len() > 2 * KEPT_BYTES {
        let middle =
            text.floor_char_boundary(KEPT_BYTES)..text.ceil_char_boundary(text.len() - KEPT_BYTES);
        text.replace_range(middle, "…");
    }
    text
}

impl fmt::Display for ParseError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", printable(&self.message), printable(&self.help))
    }
}

impl std::error::Error for ParseError {}

/// One error, with the policy text and the position that it refers to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    source: Arc<Source>,
    error: ParseError,
}

impl Diagnostic {
    fn span(&self) -> Range<usize> {
        let text = &self.source.text;
        let start = text.floor_char_boundary(self.error.span.start);
        start..text.floor_char_boundary(self.error.span.end).max(start)
    }

    /// The line and column of the error, both counted from 1.
    pub fn position(&self) -> (usize, usize) {
        let before = &self.source.text[..self.span().start];
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }

    /// The error on one line, after the text of the line that it is in. This is for input that the
    /// user never sees in the form in which it was parsed, so that a position would mean nothing.
    pub fn with_quoted_line(&self) -> String {
        let line = self.source.text.lines().nth(self.position().0 - 1).unwrap_or_default();
        match line.trim().trim_end_matches([',', '{', '[', ':', ' ']) {
            "" => self.error.to_string(),
            line => format!("{}: {}", printable(&truncate_middle(line.into())), self.error),
        }
    }

    /// Renders the error with its source line underlined, in ANSI colours.
    pub fn underlined(&self) -> String {
        let snippet = Snippet::source(&self.source.text)
            .path(printable(&self.source.name))
            .annotation(AnnotationKind::Primary.span(self.span()));
        let report = Level::ERROR
            .primary_title(printable(&self.error.message))
            .element(snippet)
            .element(Level::HELP.message(printable(&self.error.help)));
        Renderer::styled().render(&[report])
    }
}

/// The form that `--json` prints.
impl serde::Serialize for Diagnostic {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ((line, column), ParseError { message, help, .. }) = (self.position(), &self.error);
        serde_json::json!({ "source": self.source.name, "line": line, "column": column, "message": message, "help": help }).serialize(serializer)
    }
}

/// Prints the error on one line, because container clients display multi-line errors badly.
impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, column) = self.position();
        let name = printable(&self.source.name);
        write!(f, "{name}:{line}:{column}: {}", self.error)
    }
}

/// The errors that were found in a policy. There is at least one, and at most [`Self::MAX_ERRORS`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    /// The maximum number of errors that are kept. Further errors are dropped.
    pub const MAX_ERRORS: usize = 100;

    /// An error about the file at `path` as a whole.
    pub fn about_file(path: &std::path::Path, message: String, help: &str) -> Self {
        Self(vec![
            ParseError::new(0..0, message, help).within(&Source::new(path.to_string_lossy(), "")),
        ])
    }

    /// Returns `value` if there are no `errors`, and otherwise the errors.
    pub(crate) fn into_result<T>(mut errors: Vec<Diagnostic>, value: T) -> Result<T, Self> {
        errors.truncate(Self::MAX_ERRORS);
        if errors.is_empty() { Ok(value) } else { Err(Self(errors)) }
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 3;
        let shown: Vec<_> =
            self.0.iter().take(MAX_SHOWN).map(|diagnostic| diagnostic.to_string()).collect();
        f.write_str(&shown.join(". "))?;
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(f, ". `wasmlsm check` shows {more} more"),
        }
    }
}

impl std::error::Error for Diagnostics {}

/// Whether a terminal or a log viewer would interpret `c` instead of displaying it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// Escapes the characters of `text` that a terminal would interpret, including line breaks.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        if is_unprintable(c) {
            shown.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Quotes `text` as a [`printable`] string literal that is valid in JSON, YAML and TOML.
pub fn quoted(text: &str) -> String {
    printable(&serde_json::Value::from(text).to_string())
}

/// The help text for a `word` that is not among `known`. It suggests the closest known word, or
/// lists them all if none is close.
pub fn suggest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let known: Vec<_> = known.into_iter().collect();
    let word = word.to_lowercase();
    let nearest = known
        .iter()
        .filter(|_| word.len() < 64)
        .map(|name| (strsim::damerau_levenshtein(&word, &name.to_lowercase()), name))
        .min_by_key(|(distance, _)| *distance)
        .filter(|(distance, _)| *distance <= 3 && distance * 2 <= word.len());
    match nearest {
        Some((_, name)) => format!("did you mean `{name}`?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}
