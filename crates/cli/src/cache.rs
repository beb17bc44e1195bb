//! `wasmlsm cache`

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wasmlsm_engine::cache::{Cache, Digest, Entry};

use crate::places::{self, Places};
use crate::{code, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
    /// The cache of `wasmlsm run`. Without this, root gets the node's
    #[arg(long, global = true)]
    user: bool,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    places: Places,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Lists the entries, the least recently used first
    Ls,
    /// Removes entries that are damaged or of another version, and the oldest of those past the bound
    Prune {
        /// Remove every entry
        #[arg(long)]
        all: bool,
        /// The bound, such as `500MiB`, in place of the configuration's
        #[arg(long, value_name = "SIZE", value_parser = size, conflicts_with = "all")]
        max_size: Option<u64>,
    },
    /// Compiles modules now, so that their first task need not wait
    Warm {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
}

fn size(text: &str) -> Result<u64, &'static str> {
    wasmlsm_policy::node::bytes(text).ok_or("write a size such as `500MiB`")
}

pub fn run(args: &Args) -> Result<()> {
    let is_own = args.user || !(rustix::process::geteuid().is_root() || args.places.is_named());
    let config = if is_own { places::user() } else { args.places.node() }?;
    let cache = Cache::open(&config.cache)?.within(config.cache_size);
    let list = || cache.list().with_context(|| format!("cannot list {}", config.cache.display()));
    let entries = match &args.command {
        Command::Ls => list()?,
        Command::Prune { all, max_size } => {
            cache.clear_abandoned();
            let mut gone = list()?;
            gone.retain(|entry| *all || !entry.is_usable);
            let removed = gone
                .iter()
                .try_for_each(Entry::remove)
                .and_then(|()| cache.shrink_to(max_size.unwrap_or(config.cache_size)));
            gone.extend(
                removed.with_context(|| format!("cannot prune {}", config.cache.display()))?,
            );
            if !args.json {
                let freed = table::size(gone.iter().map(|entry| entry.size).sum());
                outln!("Removed {} of the entries, {freed}.", gone.len());
                return Ok(());
            }
            gone
        }
        Command::Warm { files } => {
            Cache::prepare(&config.cache)?;
            let warm = |file: &PathBuf| {
                let module = code::read(code::open(file)?)?;
                let digest = Digest::of(&*module)?;
                cache.fill(&digest, || code::compile(&module)).map(|_| digest)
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
    show(&entries, args.json);
    Ok(())
}

fn show(entries: &[Entry], json: bool) {
    if json {
        let describe = |own: &Entry| json!({ "module": own.digest.to_string(), "size": own.size, "used": table::time(own.used), "usable": own.is_usable });
        return table::json(&json!({ "entries": Value::from_iter(entries.iter().map(describe)) }));
    }
    let row = |own: &Entry| {
        let state = if own.is_usable { "ready" } else { "damaged, or of another version" };
        [
            format!("{:.19}", own.digest.to_string()),
            table::size(own.size),
            table::time(own.used),
            state.into(),
        ]
    };
    let head = ["MODULE", "SIZE", "LAST USED", "STATE"].map(String::from);
    table::print(&Vec::from_iter([head].into_iter().chain(entries.iter().map(row))));
}
