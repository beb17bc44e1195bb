//! The benchmarks. `hack/bench` builds the contenders, and runs this on a node of its own.

mod chart;
mod contender;
mod density;
mod guests;
mod http;
mod report;
mod row;
mod standalone;
mod starts;

use std::fs;
use std::path::PathBuf;

use clap::Parser;
use contender::Field;
use row::Row;

type Group = fn(&Field) -> Vec<Row>;

const GROUPS: [(&str, Group); 11] = [
    ("start", starts::small),
    ("large", starts::large),
    ("cold", starts::cold),
    ("burst", starts::burst),
    ("density", density::idle),
    ("files", guests::files),
    ("compute", guests::compute),
    ("http", http::small),
    ("python", http::python),
    ("run", standalone::published),
    ("growth", standalone::growth),
];

/// Measures wasmlsm beside other runtimes, taking turns.
#[derive(Parser)]
#[command(bin_name = "hack/bench")]
struct Args {
    /// The folder of the release build
    #[arg(long, hide = true)]
    programs: PathBuf,
    /// A further shim to measure, such as runwasi's containerd-shim-wasmtime-v1
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// The Wasmtime command, to measure beside `wasmlsm run`
    #[arg(long, value_name = "PATH")]
    wasmtime: Option<PathBuf>,
    /// Where to write bench.md, bench.json and bench.svg, in place of target/bench
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Only these groups
    #[arg(value_name = "GROUP", value_parser = GROUPS.map(|(name, _)| name))]
    only: Vec<String>,
}

fn main() -> std::io::Result<()> {
    let Args { programs, peer, wasmtime, out, only } = Args::parse();
    let out = out.unwrap_or_else(|| wasmlsm_e2e::paths::programs().with_file_name("bench"));
    fs::create_dir_all(&out)?;
    let field = Field::install(&programs, peer.as_deref(), wasmtime)?;
    let mut rows = Vec::new();
    for (name, measure) in GROUPS {
        if only.is_empty() || only.iter().any(|own| own == name) {
            eprintln!("Measuring: {name}");
            rows.extend(measure(&field));
            // After each group, so that one that fails loses no other's results.
            fs::write(out.join("bench.md"), report::table(&rows))?;
            fs::write(out.join("bench.json"), format!("{:#}\n", report::json(&rows)))?;
            fs::write(out.join("bench.svg"), chart::svg(&rows))?;
        }
    }
    print!("{}", report::table(&rows));
    Ok(())
}
