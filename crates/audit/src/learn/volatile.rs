//! Recognises the file names that will be different in the next run: dates, times, random ids and
//! process ids.
//!
//! Only clear forms count. A name that is wrongly taken for volatile gets a wider rule than it needs.

use std::ops::Range;
use std::path::Path;

use wasmlsm_policy::Rights;
use wasmlsm_policy::rule::RulePath;

/// In these forms, `9` stands for a digit, `f` for a hexadecimal digit and `-` for `-`, `_` or `.`.
const UUID: &str = "ffffffff-ffff-ffff-ffff-ffffffffffff";
const YEAR_AND_MONTH: &str = "9999-99";
/// A hexadecimal number with this many digits is a hash, a random id or a sequence number.
const MIN_ID_DIGITS: usize = 16;
/// The least number of random characters in a name from `mkstemp`.
const MIN_RANDOM_LENGTH: usize = 6;

/// The pattern that matches `path` and the paths that will take its place, or `None` if no part of
/// `path` is volatile.
pub(super) fn pattern(path: &Path) -> Option<RulePath> {
    let names = Vec::from_iter(path.to_str()?.split('/'));
    let dated = date_directories(&names);
    let masked = Vec::from_iter(names.iter().enumerate().map(|(index, name)| {
        mask(name).or_else(|| dated.contains(&index).then(|| "?".repeat(name.len())))
    }));
    masked.iter().any(Option::is_some).then(|| {
        let names = names.iter().zip(masked);
        let names = names.map(|(name, masked)| masked.unwrap_or_else(|| unquoted(name)));
        RulePath::Glob(Vec::from_iter(names).join("/"))
    })
}

/// If the task changes `path`, which already existed, the next run will probably have to create its
/// successor: tomorrow's log, say. Returns the outermost path that it will create then, and the
/// rights that this takes.
pub(super) fn successor(path: &Path, rights: Rights) -> Option<(&Path, Rights)> {
    if !rights.intersects(Rights::CHANGE) {
        return None;
    }
    let names = Vec::from_iter(path.to_str()?.split('/'));
    let is_file = Rights::ON_FILE.contains(rights);
    let directories = &names[..names.len() - usize::from(is_file)];
    let dated = date_directories(directories);
    if !dated.is_empty() && dated.end == directories.len() {
        let outermost = path.ancestors().nth(names.len() - 1 - dated.start)?;
        Some((outermost, Rights::MAKE_DIR | Rights::MAKE_FILE))
    } else {
        (is_file && mask(names.last()?).is_some()).then_some((path, Rights::MAKE_FILE))
    }
}

/// The last run of `names` that is nothing but a date, as in `2026/12/29` or `2026-12-29`.
fn date_directories(names: &[&str]) -> Range<usize> {
    let has_form =
        |name: &str, form: &str| name.len() == form.len() && starts_with_form(name, form);
    let run_at = |start: usize| match names[start..] {
        [year, month, ..] if has_form(year, "9999") && has_form(month, "99") => {
            let smaller = names[start + 2..].iter().take(2).take_while(|name| has_form(name, "99"));
            is_year_and_month(year, month).then(|| start..start + 2 + smaller.count())
        }
        [name, ..] if date_length(name) == Some(name.len()) => Some(start..start + 1),
        _ => None,
    };
    (0..names.len()).rev().find_map(run_at).unwrap_or_default()
}

/// `name` with wildcards for its volatile parts, or `None` if it has none.
fn mask(name: &str) -> Option<String> {
    // The version of a shared library may look like a date.
    if name.ends_with(".so") || name.contains(".so.") {
        return None;
    }
    let (mut masked, mut copied) = (String::new(), 0);
    for (offset, _) in name.match_indices(|c: char| c.is_ascii_alphanumeric()) {
        let (before, rest) = name.split_at(offset);
        if offset >= copied
            && let Some((length, wildcards)) = volatile_part(name, before, rest)
        {
            masked += &(unquoted(&before[copied..]) + &wildcards);
            copied = offset + length;
        }
    }
    (copied > 0).then(|| masked + &unquoted(&name[copied..]))
}

/// If a volatile part of `name` starts between `before` and `rest`, its length and its wildcards.
fn volatile_part(name: &str, before: &str, rest: &str) -> Option<(usize, String)> {
    let starts_word = !before.ends_with(|c: char| c.is_ascii_alphanumeric());
    let follows_digit = before.ends_with(|c: char| c.is_ascii_digit());
    let starts_number = !follows_digit && rest.starts_with(|c: char| c.is_ascii_digit());
    if !starts_word && !starts_number && before != "tmp" {
        return None;
    }
    let run = |matches: fn(&u8) -> bool| rest.bytes().take_while(matches).count();
    let (digits, word) = (run(u8::is_ascii_digit), run(u8::is_ascii_alphanumeric));
    let random = &rest[..run(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')];
    let length = if starts_word && starts_with_form(rest, UUID) {
        UUID.len()
    } else if starts_word && word >= MIN_ID_DIGITS && run(u8::is_ascii_hexdigit) == word {
        word
    } else if let Some(length) = date_length(rest).filter(|_| starts_number) {
        length
    } else if matches!(before, "tmp" | "tmp." | "tmp-") && looks_random(random) {
        return Some((random.len(), "?".repeat(random.len())));
    } else if starts_number && starts_word && name.split(['.', '-', '_']).any(|word| word == "pid")
    {
        return Some((digits, "*".into()));
    } else {
        return None;
    };
    let wildcard = |c: char| if "-_.".contains(c) { c } else { '?' };
    Some((length, rest[..length].chars().map(wildcard).collect()))
}

/// The length of the date or Unix time at the start of `text`, with the time of day after it.
fn date_length(text: &str) -> Option<usize> {
    let digits = text.bytes().take_while(u8::is_ascii_digit).count();
    let is_date = match digits {
        4 if starts_with_form(text, YEAR_AND_MONTH) => {
            is_year_and_month(&text[..4], &text[5..7])
                && !text[7..].starts_with(|c: char| c.is_ascii_digit())
        }
        // Seconds or milliseconds since 1970, between 2017 and 2033.
        10 | 13 if ("15".."20").contains(&&text[..2]) => true,
        8 | 10 | 12 | 14 => {
            is_year_and_month(&text[..4], &text[4..6]) && ("01"..="31").contains(&&text[6..8])
        }
        _ => false,
    };
    let span =
        text.find(|c: char| !c.is_ascii_digit() && !"-_.:T".contains(c)).unwrap_or(text.len());
    is_date.then(|| text[..span].trim_end_matches(|c: char| !c.is_ascii_digit()).len())
}

fn is_year_and_month(year: &str, month: &str) -> bool {
    year.starts_with("20") && ("01"..="12").contains(&month)
}

fn looks_random(word: &str) -> bool {
    let is_unlike_a_word = |c: char| c.is_ascii_digit() || c.is_ascii_uppercase();
    word.len() >= MIN_RANDOM_LENGTH && word.contains(is_unlike_a_word)
}

fn starts_with_form(text: &str, form: &str) -> bool {
    text.len() >= form.len()
        && text.bytes().zip(form.bytes()).all(|(byte, wanted)| match wanted {
            b'9' => byte.is_ascii_digit(),
            b'f' => byte.is_ascii_hexdigit(),
            _ => b"-_.".contains(&byte),
        })
}

/// A pattern cannot be quoted, so `?` takes the place of each character that would need quotes.
fn unquoted(text: &str) -> String {
    let needs_quotes = |c: char| RulePath::Literal(c.into()).to_string().starts_with('"');
    text.replace(needs_quotes, "?")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dates_times_and_ids_become_wildcards_and_ordinary_names_do_not() {
        for (path, expected) in [
            ("/in/report-2026-12-29.csv", "/in/report-????-??-??.csv"),
            ("/in/20261229_1330.mp3", "/in/????????_????.mp3"),
            ("/in/a b;2026-12-29T13:30:00Z", "/in/a?b?????-??-???????????Z"),
            ("/in/2026/12/29/data", "/in/????/??/??/data"),
            ("/in/dump.1798550000.gz", "/in/dump.??????????.gz"),
            (
                "/jobs/123e4567-e89b-12d3-a456-426614174000/in",
                "/jobs/????????-????-????-????-????????????/in",
            ),
            ("/wal/00000001000000000000000A", "/wal/????????????????????????"),
            ("/tmp/tmp.k3XzQ9pLm2", "/tmp/tmp.??????????"),
            ("/run/worker.4242.pid", "/run/worker.*.pid"),
        ] {
            assert_eq!(pattern(path.as_ref()), Some(RulePath::Glob(expected.into())));
        }
        for path in [
            "/usr/lib/python3.11/__pycache__/os.cpython-311.pyc",
            "/usr/lib/libabsl_base.so.20220623.0.0",
            "/data/base/16384/2619_fsm",
            "/run/.s.PGSQL.5432.lock",
            "/etc/tmpfiles.d/99999999",
            "/srv/2026-13-01/é2026",
        ] {
            assert_eq!(pattern(path.as_ref()), None, "{path}");
        }
    }
}
