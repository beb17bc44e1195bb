//! Limits how often a guest's failing calls are reported on stderr.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(60);
/// The most different lines in one interval.
const MAX_LINES: usize = 16;

/// The lines that have been printed in the last minute, and when.
#[derive(Default)]
pub struct RecentWarnings(Mutex<HashMap<String, Instant>>);

impl RecentWarnings {
    /// Whether to print `line` now.
    pub fn is_due(&self, line: &str) -> bool {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        recent.retain(|_, printed| printed.elapsed() < INTERVAL);
        let is_due = recent.len() < MAX_LINES && !recent.contains_key(line);
        if is_due {
            recent.insert(line.into(), Instant::now());
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_repeated_line_nor_a_flood_of_different_ones_is_printed() {
        let recent = RecentWarnings::default();
        assert_eq!([recent.is_due("0"), recent.is_due("0")], [true, false]);
        assert_eq!((1..100).filter(|n| recent.is_due(&n.to_string())).count(), MAX_LINES - 1);
    }
}
