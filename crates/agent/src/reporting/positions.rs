//! Stores how far each audit log has been reported, so that a restarted agent reports no denial a
//! second time, and misses none that happened while it was down.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use wasmlsm_audit::log::{Position, Run};

/// This file exists once the logs from before the agent's first start have their positions.
const INITIALIZED: &str = "initialized";

/// A directory with one file for each run, named like the run's log directory.
pub struct Positions(PathBuf);

impl Positions {
    /// Opens `directory`, and removes the positions of logs other than `runs`. On the agent's first
    /// start, all that `runs` have logged so far counts as reported.
    pub fn open(directory: &Path, runs: &[Run]) -> io::Result<Self> {
        fs::create_dir_all(directory)?;
        let (positions, marker) = (Self(directory.into()), directory.join(INITIALIZED));
        let known: BTreeSet<_> = runs.iter().map(|run| positions.file(run)).collect();
        for entry in directory.read_dir()? {
            let path = entry?.path();
            if path != marker && !known.contains(&path) {
                fs::remove_file(path)?;
            }
        }
        if !marker.try_exists()? {
            runs.iter().try_for_each(|run| positions.save(run, run.end()?))?;
            fs::write(marker, "")?;
        }
        Ok(positions)
    }

    /// Where to continue in `run`.
    pub fn load(&self, run: &Run) -> io::Result<Position> {
        match fs::read(self.file(run)) {
            // A power cut can leave the file empty. The run has then ended, and has been reported.
            Ok(bytes) => serde_json::from_slice(&bytes).or_else(|_| run.end()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Position::default()),
            Err(error) => Err(error),
        }
    }

    pub fn save(&self, run: &Run, position: Position) -> io::Result<()> {
        let mut staged = tempfile::NamedTempFile::new_in(&self.0)?;
        staged.write_all(&serde_json::to_vec(&position)?)?;
        staged.persist(self.file(run))?;
        Ok(())
    }

    /// Forgets a run whose log has been pruned.
    pub fn remove(&self, run: &Run) {
        // A file that remains is removed at the agent's next start.
        let _ = fs::remove_file(self.file(run));
    }

    fn file(&self, run: &Run) -> PathBuf {
        self.0.join(run.directory().file_name().unwrap_or_default())
    }
}
