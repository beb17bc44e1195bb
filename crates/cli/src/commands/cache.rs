//! `wasmlsm cache`: lists, prunes and fills the cache of compiled code.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wasmlsm_engine::cache::{Cache, Digest, Entry};

use crate::support::directories::{self, ConfigArg};
use crate::support::{compilation, output};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// Use this user's cache, as `wasmlsm run` does. By default, root uses the node's cache
    #[arg(long, global = true)]
    user: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    config: ConfigArg,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Lists the entries, least recently used first
    Ls,
    /// Removes damaged entries and those of other versions, then the oldest until the cache fits
    /// its size limit
    Prune {
        /// Remove every entry
        #[arg(long)]
        all: bool,
        /// Use this size limit, such as `500MiB`, instead of the configured one
        #[arg(long, value_name = "SIZE", value_parser = parse_size, conflicts_with = "all")]
        max_size: Option<u64>,
    },
    /// Compiles modules now, so that their first task does not wait for the compiler
    Warm {
        /// The modules or components to compile
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    wasmlsm_policy::node::parse_size(text).ok_or("write a size such as `500MiB`")
}

pub fn run(args: &Args) -> Result<()> {
    let use_user_cache =
        args.user || !(rustix::process::geteuid().is_root() || args.config.is_given());
    let config =
        if use_user_cache { directories::user_config() } else { args.config.node_config() }?;
    let cache = Cache::open(&config.cache)?.with_max_size(config.cache_size);
    let list = || cache.list().with_context(|| format!("cannot list {}", config.cache.display()));
    let entries = match &args.command {
        Command::Ls => list()?,
        Command::Prune { all, max_size } => {
            cache.clear_abandoned();
            let mut evicted = list()?;
            evicted.retain(|entry| *all || !entry.is_usable);
            let removed = evicted
                .iter()
                .try_for_each(Entry::remove)
                .and_then(|()| cache.shrink_to(max_size.unwrap_or(config.cache_size)));
            evicted.extend(
                removed.with_context(|| format!("cannot prune {}", config.cache.display()))?,
            );
            if !args.json {
                let freed = output::format_size(evicted.iter().map(|entry| entry.size).sum());
                outln!("Removed {} of the entries, {freed}.", evicted.len());
                return Ok(());
            }
            evicted
        }
        Command::Warm { files } => {
            Cache::prepare(&config.cache)?;
            let warm = |file: &PathBuf| {
                let module = compilation::read_module(compilation::open_module(file)?)?;
                let digest = Digest::of(&*module)?;
                cache.get_or_compile(&digest, || compilation::compile(&module)).map(|_| digest)
            };
            let digests = files.iter().map(|file| {
                warm(file).with_context(|| format!("cannot compile {}", file.display()))
            });
            let digests = digests.collect::<Result<Vec<_>>>()?;
            list()?
                .into_iter()
                .filter(|entry| entry.is_usable && digests.contains(&entry.digest))
                .collect()
        }
    };
    print_entries(&entries, args.json);
    Ok(())
}

fn print_entries(entries: &[Entry], json: bool) {
    if json {
        let describe = |entry: &Entry| json!({ "module": entry.digest.to_string(), "size": entry.size, "used": output::format_time(entry.used), "usable": entry.is_usable });
        return output::print_json(
            &json!({ "entries": Value::from_iter(entries.iter().map(describe)) }),
        );
    }
    let row = |entry: &Entry| {
        let state = if entry.is_usable { "ready" } else { "damaged, or of another version" };
        [
            format!("{:.19}", entry.digest.to_string()),
            output::format_size(entry.size),
            output::format_time(entry.used),
            state.into(),
        ]
    };
    let header = ["MODULE", "SIZE", "LAST USED", "STATE"].map(String::from);
    output::print_table(&Vec::from_iter([header].into_iter().chain(entries.iter().map(row))));
}
