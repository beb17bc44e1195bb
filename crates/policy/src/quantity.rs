//! Parses and prints the numbers in settings: counts, sizes and durations.

use std::ops::RangeInclusive;

use crate::rule::{ParseError, SpannedText};

/// A unit's name, and how many of the smallest unit it stands for.
type Unit = (&'static str, u64);

/// A size is printed in the last of these units that divides it.
const SIZE_UNITS: [Unit; 7] = [
    ("", 1),
    ("K", 1_000),
    ("Ki", 1 << 10),
    ("M", 1_000_000),
    ("Mi", 1 << 20),
    ("G", 1_000_000_000),
    ("Gi", 1 << 30),
];
const TIME_UNITS: [Unit; 4] = [("ms", 1), ("s", 1_000), ("m", 60_000), ("h", 3_600_000)];

/// The values that one numeric setting may have.
pub(crate) struct Quantity {
    kind: Kind,
    range: RangeInclusive<u64>,
    example: &'static str,
}

enum Kind {
    /// A number of the things that are named.
    Count(&'static str),
    Bytes,
    Milliseconds,
}

pub(crate) const fn count(
    things: &'static str,
    range: RangeInclusive<u64>,
    example: &'static str,
) -> Quantity {
    Quantity { kind: Kind::Count(things), range, example }
}

pub(crate) const fn size(bytes: RangeInclusive<u64>, example: &'static str) -> Quantity {
    Quantity { kind: Kind::Bytes, range: bytes, example }
}

pub(crate) const fn duration(millis: RangeInclusive<u64>, example: &'static str) -> Quantity {
    Quantity { kind: Kind::Milliseconds, range: millis, example }
}

impl Quantity {
    /// Parses `text` into a count, bytes or milliseconds.
    pub fn parse(&self, text: SpannedText<'_>) -> Result<u64, ParseError> {
        let (value, what, form) = match self.kind {
            Kind::Count(things) => (text.number(), format!("a number of {things}"), "a number"),
            Kind::Bytes => {
                (parse_size(text.as_str()), "a size".into(), "a whole number and Ki, Mi or Gi,")
            }
            Kind::Milliseconds => {
                (parse_millis(text.as_str()), "a duration".into(), "a number and ms, s, m or h,")
            }
        };
        let message = match value {
            Some(value) if self.range.contains(&value) => return Ok(value),
            Some(value) if value < *self.range.start() => "this is too small".into(),
            Some(_) => "this is too large".into(),
            None => format!("this is not {what}"),
        };
        let (low, high) = (self.format(*self.range.start()), self.format(*self.range.end()));
        let help = format!("write {form} from {low} to {high}, such as `{}`", self.example);
        Err(text.error(message, help))
    }

    /// Prints `value` in a form that [`Self::parse`] reads.
    pub fn format(&self, value: u64) -> String {
        let units: &[Unit] = match self.kind {
            Kind::Count(_) => &[],
            Kind::Bytes => &SIZE_UNITS,
            Kind::Milliseconds => &TIME_UNITS,
        };
        let unit = units.iter().rfind(|(_, factor)| value.is_multiple_of(*factor));
        let (name, factor) = unit.unwrap_or(&("", 1));
        format!("{}{name}", value / factor)
    }
}

/// Parses a size such as `512MiB` or `2G` into bytes.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = split_where(text, |c| !c.is_ascii_digit());
    let unit = unit.trim();
    let factor = factor_of(unit.strip_suffix(['B', 'b']).unwrap_or(unit), &SIZE_UNITS)?;
    number.parse::<u64>().ok()?.checked_mul(factor).filter(|bytes| *bytes < 1 << 62)
}

/// Parses a duration as Go and Kubernetes write it, such as `500ms`, `1.5s` or `1m30s`.
fn parse_millis(text: &str) -> Option<u64> {
    let (mut rest, mut total) = (text, 0_u64);
    loop {
        let (number, after) = split_where(rest, |c| !c.is_ascii_digit() && c != '.');
        let (unit, after) = split_where(after, |c| c.is_ascii_digit());
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u64 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10_u64.checked_pow(fraction.len().try_into().ok()?)?;
        let millis = digits.checked_mul(factor_of(unit.trim(), &TIME_UNITS)?)? / scale;
        (rest, total) = (after, total.checked_add(millis)?);
        if rest.is_empty() {
            return Some(total);
        }
    }
}

fn split_where(text: &str, is_end: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(is_end).unwrap_or(text.len()))
}

fn factor_of(unit: &str, units: &[Unit]) -> Option<u64> {
    units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit)).map(|(_, factor)| *factor)
}
