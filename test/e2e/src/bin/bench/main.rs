//! The benchmarks. `hack/bench` builds the runtimes to compare, and runs this program on a
//! disposable test node.

mod cgroup_programs;
mod chart;
mod cluster;
mod density;
mod guests;
mod http;
mod report;
mod row;
mod runtimes;
mod servers;
mod standalone;
mod starts;

use std::fs;
use std::path::PathBuf;

use clap::Parser;
use row::Row;
use runtimes::BenchSetup;

type Group = fn(&BenchSetup) -> Vec<Row>;

const GROUPS: [(&str, Group); 18] = [
    ("start", starts::small),
    ("large", starts::large),
    ("cold", starts::cold),
    ("burst", starts::burst),
    ("density", density::idle),
    ("many", density::many),
    ("files", guests::files),
    ("compute", guests::compute),
    ("http", http::small),
    ("python", http::python),
    ("p3", http::p3),
    ("spin", http::spin),
    ("nginx", servers::nginx),
    ("redis", servers::redis),
    ("cgroup", cgroup_programs::cost),
    ("run", standalone::published_workloads),
    ("growth", standalone::growth),
    // This group comes last, because it leaves a control plane running.
    ("cluster", cluster::many_policies),
];

/// Compares wasmlsm with other runtimes, sampling each in turn.
#[derive(Parser)]
#[command(bin_name = "hack/bench")]
struct Args {
    /// The directory of the release build
    #[arg(long, hide = true)]
    programs: PathBuf,
    /// Another shim to measure, such as runwasi's containerd-shim-wasmtime-v1
    #[arg(long, value_name = "PATH")]
    peer: Option<PathBuf>,
    /// The shim of an older wasmlsm, to compare the start and the memory of a task with
    #[arg(long, value_name = "PATH")]
    older: Option<PathBuf>,
    /// The Wasmtime command, to compare with `wasmlsm run` and with the HTTP server
    #[arg(long, value_name = "PATH")]
    wasmtime: Option<PathBuf>,
    /// Where to write bench.md, bench.json and bench.svg, instead of target/bench
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run only these groups
    #[arg(value_name = "GROUP", value_parser = GROUPS.map(|(name, _)| name))]
    only: Vec<String>,
}

fn main() -> std::io::Result<()> {
    let Args { programs, peer, older, wasmtime, out, only } = Args::parse();
    let out = out.unwrap_or_else(|| wasmlsm_e2e::paths::programs().with_file_name("bench"));
    fs::create_dir_all(&out)?;
    let setup = BenchSetup::install(&programs, [peer, older], wasmtime)?;
    let mut rows = Vec::new();
    for (name, measure) in GROUPS {
        if only.is_empty() || only.iter().any(|group| group == name) {
            eprintln!("Measuring: {name}");
            rows.extend(measure(&setup));
            // The reports are written after each group, so that a failing group does not lose the
            // earlier results.
            fs::write(out.join("bench.md"), report::table(&rows))?;
            fs::write(out.join("bench.json"), format!("{:#}\n", report::json(&rows)))?;
            fs::write(out.join("bench.svg"), chart::svg(&rows))?;
        }
    }
    print!("{}", report::table(&rows));
    Ok(())
}
