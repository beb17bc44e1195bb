//! `wasmlsm completions` and `wasmlsm man`: generate shell completions and man pages from the
//! definition of the command line.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};

#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to generate completions for
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
pub struct ManArgs {
    /// Write a page for each command into this directory, instead of printing the main page
    dir: Option<PathBuf>,
}

impl CompletionsArgs {
    pub fn run(&self, mut command: clap::Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "wasmlsm", &mut script);
        Ok(std::io::stdout().write_all(&script)?)
    }
}

impl ManArgs {
    pub fn run(&self, command: clap::Command) -> Result<()> {
        let Some(dir) = &self.dir else {
            return Ok(clap_mangen::Man::new(command).render(&mut std::io::stdout())?);
        };
        let written =
            std::fs::create_dir_all(dir).and_then(|()| clap_mangen::generate_to(command, dir));
        written.with_context(|| format!("cannot write to {}", dir.display()))
    }
}
