//! Reads events from text that a user supplies: a task's stderr, or records saved from `wasmlsm
//! audit --json`.

use std::io::{self, BufRead, BufReader, Read};

use serde::Deserialize;

use crate::{Event, VERSION};

/// No record is longer than this. A longer line is split and read as several lines.
pub(crate) const MAX_LINE_LENGTH: u64 = 256 << 10;
/// UTF-16 input is limited in size because it is decoded in memory.
const MAX_UTF16_BYTES: u64 = 512 << 20;

/// The result of parsing one line.
#[derive(Debug, PartialEq, Eq)]
pub enum Line {
    /// A JSON audit record.
    Record(Event),
    /// A message that wasmlsm printed to the task's stderr.
    Message(Event),
    /// A record or message that is damaged, or that a later version of the format wrote.
    Unreadable,
    /// Any other line, such as the task's own output.
    Other,
}

impl Line {
    /// Parses `line`, ignoring a byte order mark and leading whitespace.
    pub fn parse(line: &[u8]) -> Self {
        /// The fields that distinguish a record from JSON that the task printed itself.
        #[derive(Deserialize)]
        struct RecordHeader {
            version: u32,
            #[serde(rename = "task")]
            _task: serde::de::IgnoredAny,
        }
        let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii_start();
        // A record that starts exactly as wasmlsm writes it need not be parsed twice to find its
        // version.
        let version = match line.strip_prefix(br#"{"version":"#) {
            Some(rest) if rest.starts_with(br#"1,"time":"#) => Some(VERSION),
            _ if line.starts_with(b"{") => {
                serde_json::from_slice::<RecordHeader>(line).ok().map(|header| header.version)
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
                    None if Event::looks_like_message(&line) => Self::Unreadable,
                    None => Self::Other,
                }
            }
        }
    }
}

/// Calls `on_line` for every line of `source`, which may be encoded in UTF-8 or UTF-16.
pub fn read<E: From<io::Error>>(
    source: impl Read,
    mut on_line: impl FnMut(Line) -> Result<(), E>,
) -> Result<(), E> {
    let mut source: Box<dyn BufRead> = Box::new(BufReader::with_capacity(1 << 16, source));
    // UTF-16 starts with a byte order mark, or with an ASCII character next to a zero byte.
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=0x7f, 0, ..] | [0, 1..=0x7f, ..] =
        source.fill_buf()?
    {
        let mut bytes = Vec::new();
        source.take(MAX_UTF16_BYTES).read_to_end(&mut bytes)?;
        let text = wasmlsm_policy::document::decode("", &bytes)
            .ok()
            .filter(|_| (bytes.len() as u64) < MAX_UTF16_BYTES);
        let text = text.ok_or_else(|| {
            io::Error::other("the input is UTF-16 and is damaged or too large; save it as UTF-8")
        })?;
        source = Box::new(io::Cursor::new(text));
    }
    let mut line = Vec::new();
    while source.by_ref().take(MAX_LINE_LENGTH).read_until(b'\n', &mut line)? > 0 {
        // A lone carriage return also ends a line. It cannot be part of a path, because messages
        // and records escape it.
        line.split(|byte| *byte == b'\r').try_for_each(|part| on_line(Line::parse(part)))?;
        line.clear();
    }
    Ok(())
}
