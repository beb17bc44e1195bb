//! The names of the files in a log directory, and functions that list them while other processes
//! create and remove logs.

use std::fs::DirEntry;
use std::io;
use std::path::{Path, PathBuf};

pub(super) const LAYOUT_VERSION: &str = "v1";
/// The number of digits of the start time in the name of a run's directory.
pub(super) const TIME_DIGITS: usize = 20;
pub(super) const TOTALS_FILE: &str = "totals.json";

pub(super) fn log_file(directory: &Path, number: u64) -> PathBuf {
    directory.join(format!("{number}.jsonl"))
}

/// Lists `directory`. The list is empty if the directory has not been created yet, or has been
/// pruned.
pub(super) fn list_directory(directory: &Path) -> io::Result<Vec<DirEntry>> {
    none_if_missing(directory.read_dir())?.into_iter().flatten().collect()
}

/// Turns a "not found" error into `None`. Any other failure stays an error.
pub(super) fn none_if_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}

/// The numbers of the log files in `directory`, in ascending order.
pub(super) fn file_numbers(directory: &Path) -> io::Result<Vec<u64>> {
    let number = |entry: &DirEntry| {
        let number = entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()?;
        // The writer never creates a name such as `01.jsonl`. If it were accepted, a reader would
        // keep trying to open `1.jsonl`.
        (log_file(directory, number) == entry.path()).then_some(number)
    };
    let mut numbers: Vec<_> = list_directory(directory)?.iter().filter_map(number).collect();
    numbers.sort_unstable();
    Ok(numbers)
}
