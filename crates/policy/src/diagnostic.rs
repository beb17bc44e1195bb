//! Errors in a policy: what is wrong, where, and what to write instead.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// A piece of policy text and what the user calls it: a file name or an annotation key.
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

/// A fault whose span is relative to some text that the caller knows.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    pub(crate) span: Range<usize>,
    pub(crate) message: String,
    pub(crate) help: String,
}

impl Fault {
    pub(crate) fn new(
        span: Range<usize>,
        message: impl Into<String>,
        help: impl Into<String>,
    ) -> Self {
        Self { span, message: clipped(message.into()), help: clipped(help.into()) }
    }

    pub(crate) fn within(self, source: &Arc<Source>) -> Diagnostic {
        Diagnostic { source: source.clone(), fault: self }
    }
}

/// A message quotes the input, of which one word may be megabytes long.
fn clipped(mut text: String) -> String {
    const KEPT: usize = 2500;
    if text.len() > 2 * KEPT {
        let middle = text.floor_char_boundary(KEPT)..text.ceil_char_boundary(text.len() - KEPT);
        text.replace_range(middle, "…");
    }
    text
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", printable(&self.message), printable(&self.help))
    }
}

impl std::error::Error for Fault {}

/// One error, at its place in a policy.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostic {
    source: Arc<Source>,
    fault: Fault,
}

impl Diagnostic {
    fn span(&self) -> Range<usize> {
        let text = &self.source.text;
        let start = text.floor_char_boundary(self.fault.span.start);
        start..text.floor_char_boundary(self.fault.span.end).max(start)
    }

    /// The line and column of the error, from 1.
    pub fn position(&self) -> (usize, usize) {
        let before = &self.source.text[..self.span().start];
        let line = before.rsplit('\n').next().unwrap_or_default();
        (before.matches('\n').count() + 1, line.chars().count() + 1)
    }

    /// The error with its place underlined, in ANSI colours.
    pub fn underlined(&self) -> String {
        let snippet = Snippet::source(&self.source.text)
            .path(printable(&self.source.name))
            .annotation(AnnotationKind::Primary.span(self.span()));
        let report = Level::ERROR
            .primary_title(printable(&self.fault.message))
            .element(snippet)
            .element(Level::HELP.message(printable(&self.fault.help)));
        Renderer::styled().render(&[report])
    }
}

/// For `--json`.
impl serde::Serialize for Diagnostic {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let ((line, column), Fault { message, help, .. }) = (self.position(), &self.fault);
        serde_json::json!({ "source": self.source.name, "line": line, "column": column, "message": message, "help": help }).serialize(serializer)
    }
}

/// One line, because container clients show nothing else well.
impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (line, column) = self.position();
        let name = printable(&self.source.name);
        write!(f, "{name}:{line}:{column}: {}", self.fault)
    }
}

/// The errors that were found in a policy, up to [`Self::MOST`]; never empty.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Diagnostics(pub Vec<Diagnostic>);

impl Diagnostics {
    /// Any further ones are left out.
    pub const MOST: usize = 100;

    /// An error that is about the whole of the file at `path`.
    pub fn about_file(path: &std::path::Path, message: String, help: &str) -> Self {
        Self(vec![Fault::new(0..0, message, help).within(&Source::new(path.to_string_lossy(), ""))])
    }

    pub(crate) fn or<T>(mut errors: Vec<Diagnostic>, value: T) -> Result<T, Self> {
        errors.truncate(Self::MOST);
        if errors.is_empty() { Ok(value) } else { Err(Self(errors)) }
    }
}

impl fmt::Display for Diagnostics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 3;
        let shown: Vec<_> = self.0.iter().take(SHOWN).map(|d| d.to_string()).collect();
        f.write_str(&shown.join(". "))?;
        match self.0.len().saturating_sub(SHOWN) {
            0 => Ok(()),
            more => write!(f, ". `wasmlsm check` shows {more} more"),
        }
    }
}

impl std::error::Error for Diagnostics {}

/// Whether a terminal or a log would act on `c` instead of showing it.
pub(crate) fn is_unprintable(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` on one line, with nothing that a terminal would act on.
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

/// `text` as a string that JSON, YAML and TOML all read back, and that is [`printable`].
pub fn quoted(text: &str) -> String {
    printable(&serde_json::Value::from(text).to_string())
}

/// Help for a word that is not one of `known`: the nearest of them, or else the list.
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
