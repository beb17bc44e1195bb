//! Events in text that a user brings: a task's stderr, or records saved from `wasmlsm audit --json`.

use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

use crate::{Event, VERSION};

/// No record is longer. A longer line is read as several.
pub(crate) const LONGEST_LINE: u64 = 256 << 10;
/// UTF-16 is decoded in memory.
const LARGEST_UTF16: u64 = 512 << 20;

/// What one line is.
#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    /// A record.
    Record(Event),
    /// A message of ours.
    Message(Event),
    /// A record or a message that is damaged, or of a later version.
    Unreadable,
    /// The task's own output.
    Other,
}

impl Line {
    /// Reads `line`.
    pub fn parse(line: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct Mark {
            version: u32,
            #[serde(rename = "task")]
            _task: serde::de::IgnoredAny,
        }
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_start();
        // As we write them, so the version need not be parsed.
        let version = match line.strip_prefix(br#"{"version":"#) {
            Some(rest) if rest.starts_with(br#"1,"time":"#) => Some(VERSION),
            _ if line.starts_with(b"{") => {
                serde_json::from_slice::<Mark>(line).ok().map(|own| own.version)
            }
            _ => None,
        };
        match version {
            Some(VERSION) => serde_json::from_slice(line).map_or(Self::Unreadable, Self::Record),
            Some(_) => Self::Unreadable,
            None => {
                let line = String::from_utf8_lossy(line);
                match Event::from_message(&line) {
                    Some(event) => Self::Message(event),
                    None if Event::is_begun_by(&line) => Self::Unreadable,
                    None => Self::Other,
                }
            }
        }
    }
}

/// Calls `each` with every line of `source`, which may be in UTF-8 or UTF-16.
pub fn read<E: From<io::Error>>(
    source: impl Read,
    mut each: impl FnMut(Line) -> Result<(), E>,
) -> Result<(), E> {
    let mut source: Box<dyn BufRead> = Box::new(BufReader::with_capacity(1 << 16, source));
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=0x7f, 0, ..] | [0, 1..=0x7f, ..] =
        source.fill_buf()?
    {
        let mut bytes = Vec::new();
        source.take(LARGEST_UTF16).read_to_end(&mut bytes)?;
        let text = wasmlsm_policy::document::decode("", &bytes)
            .ok()
            .filter(|_| (bytes.len() as u64) < LARGEST_UTF16);
        let text = text.ok_or_else(|| {
            io::Error::other("it is UTF-16 that is damaged or too large; save it as UTF-8")
        })?;
        source = Box::new(io::Cursor::new(text));
    }
    let mut line = Vec::new();
    while source.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? > 0 {
        // Lines that end in a lone CR. A name of ours has none, since it is escaped.
        line.split(|byte| *byte == b'\r').try_for_each(|part| each(Line::parse(part)))?;
        line.clear();
    }
    Ok(())
}
