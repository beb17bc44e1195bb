//! `wasmlsm completions` and `wasmlsm man`

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::Command;

#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct Man {
    /// Write a page for each command into this folder, in place of the first page to stdout
    dir: Option<PathBuf>,
}

impl Completions {
    pub fn run(&self) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "wasmlsm", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}

impl Man {
    pub fn run(&self) -> Result<()> {
        let Some(dir) = &self.dir else {
            return Ok(clap_mangen::Man::new(Command::command()).render(&mut std::io::stdout())?);
        };
        let written = std::fs::create_dir_all(dir)
            .and_then(|()| clap_mangen::generate_to(Command::command(), dir));
        written.with_context(|| format!("cannot write to {}", dir.display()))
    }
}
