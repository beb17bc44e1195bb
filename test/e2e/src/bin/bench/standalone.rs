//! Measures the `wasmlsm` command, without containerd.

use std::fs;

use wasmlsm_e2e::{TempTree, paths};

use crate::row::Target::{AtMost, Unset};
use crate::row::{Row, Series, parse_probe_number, sampler, timed};
use crate::runtimes::BenchSetup;

/// Returns the command `line` with `HOME` set to `home`. No argument may contain a space.
fn command_with_home(home: &TempTree, line: &str) -> Vec<String> {
    let line = format!("env HOME={} {line}", home.root().display());
    line.split_whitespace().map(String::from).collect()
}

fn wasmlsm(home: &TempTree, arguments: &str) -> Vec<String> {
    command_with_home(home, &format!("wasmlsm {arguments}"))
}

fn probe(home: &TempTree, flags: &str, operation: &str) -> Vec<String> {
    let module = paths::guests().join("probe.wasm");
    let data = home.path("data");
    let start = format!("run {} --dir {} {flags} --", module.display(), data.display());
    [wasmlsm(home, &start), vec![operation.into()]].concat()
}

fn probe_in_wasmtime(home: &TempTree, program: &str, operation: &str) -> Vec<String> {
    let module = paths::guests().join("probe.wasm");
    let start = format!("{program} run --dir {} {}", home.path("data").display(), module.display());
    [command_with_home(home, &start), vec![operation.into()]].concat()
}

/// Measures the workloads for which results have been published for Wasm under Landlock.
pub fn published_workloads(setup: &BenchSetup) -> Vec<Row> {
    let home = TempTree::new("data/");
    let mut work = vec![("sorting 10,000 numbers".to_owned(), "sort 10000".to_owned())];
    for (name, kilobytes) in
        [("0 bytes", 0), ("100 KB", 100), ("1 MB", 1000), ("10 MB", 10_000), ("100 MB", 100_000)]
    {
        let file = home.path(&format!("data/{kilobytes}"));
        fs::write(&file, vec![b'x'; kilobytes * 1000]).expect("the disk has space");
        work.push((format!("reading {name}"), format!("slurp {}", file.display())));
    }
    let rule = format!("--fs-allow {}:ro", home.path("data").display());
    let measure = |(name, operation): (String, String)| {
        let plain = |program| ("Wasmtime", probe_in_wasmtime(&home, program, &operation));
        let plain = setup.wasmtime.as_deref().map(plain);
        let lines = [
            ("Landlock", probe(&home, &rule, &operation)),
            ("no Landlock", probe(&home, &format!("{rule} --no-landlock"), &operation)),
            ("native", vec!["env".into(), "probe".into(), operation]),
        ];
        let all = lines.into_iter().chain(plain).map(|(name, line)| {
            parse_probe_number(&timed(&line).1);
            sampler(name, move || timed(&line).0)
        });
        Row::alternate(&format!("`wasmlsm run`, {name}"), "ms", 41, all.collect())
            .ratio("Landlock", "no Landlock", Unset)
            .ratio("Landlock", "Wasmtime", AtMost(1.05))
    };
    work.into_iter().map(measure).collect()
}

/// Returns an audit log of `count` records about 10,000 files, all derived from one real record.
fn log(home: &TempTree, count: usize) -> String {
    let file = home.path("data/NAME").display().to_string();
    timed(&probe(home, "--audit --name seed", &format!("read {file}")));
    let records = timed(&wasmlsm(home, "audit --json seed")).1;
    let (start, record) = records.split_once('\n').expect("the log has two records");
    let name = |index: usize| format!("{}/{}", index % 100, index % 10_000);
    let lines = (0..count).map(|index| record.replace("NAME", &name(index)) + "\n");
    format!("{start}\n{}", String::from_iter(lines))
}

/// Measures how the cost grows when the input is ten times as large.
pub fn growth(_: &BenchSetup) -> Vec<Row> {
    let home = TempTree::new("data/NAME=x");
    let save = |name: String, text: String| {
        fs::write(home.path(&name), text).expect("the disk has space");
        home.path(&name).display().to_string()
    };
    let tenfold = |work: &str, base_count: usize, line: &dyn Fn(usize) -> Vec<String>| {
        let names = [base_count, base_count * 10].map(|count| count.to_string());
        let all = [(&names[0], line(base_count)), (&names[1], line(base_count * 10))]
            .map(|(name, line)| sampler(name, move || timed(&line).0));
        Row::warm(work, "ms", 3, all.into()).ratio(&names[1], &names[0], AtMost(11.0))
    };
    let learn = |count| format!("learn {}", save(format!("{count}.log"), log(&home, count)));
    let document = |count| {
        let rules = String::from_iter((0..count).map(|name| format!("    - /data/{name}:rw\n")));
        save(format!("{count}.yaml"), format!("allow:\n  fs:\n{rules}"))
    };
    let pattern = |count: usize| {
        home.add(&String::from_iter((0..count).map(|name| format!("data/{count}/{name}=x "))));
        probe(&home, &format!("--fs-allow {}/{count}/*:R", home.path("data").display()), "say x")
    };
    let network = |count: usize| {
        let rule = |n: usize| format!("    - connect tcp 10.0.{}.{}:443\n", n / 256, n % 256);
        save(
            format!("net{count}.yaml"),
            format!("allow:\n  net:\n{}", String::from_iter((0..count).map(rule))),
        )
    };
    let mut rows = vec![
        tenfold("`wasmlsm policy add`, by count of network rules", 4000, &|count| {
            let add = wasmlsm(&home, &format!("policy add {}", network(count)));
            [add, vec!["net-allow=bind tcp *:80".into()]].concat()
        }),
        tenfold("`wasmlsm policy diff`, by count of network rules", 4000, &|count| {
            wasmlsm(&home, &format!("policy diff {} {}", network(count), network(count + 1)))
        }),
        tenfold("`wasmlsm check`, by count of rules", 5000, &|count| {
            wasmlsm(&home, &format!("check {}", document(count)))
        }),
        tenfold("`wasmlsm run`, by matches of a pattern", 2000, &pattern),
        tenfold("`wasmlsm learn`, by count of events", 100_000, &|count| {
            wasmlsm(&home, &learn(count))
        }),
    ];
    let peak = |count: usize| {
        let peak_file = home.path("peak").display().to_string();
        let time = ["time", "-f", "%M", "-o", &peak_file].map(String::from);
        timed(&[time.into(), wasmlsm(&home, &learn(count))].concat());
        let kibibytes: f64 = home.read("peak").trim().parse().expect("a number");
        Series::new(&count.to_string(), vec![kibibytes / 1024.0])
    };
    let peaks = [100_000, 1_000_000].map(peak).into();
    rows.push(Row::new("`wasmlsm learn`, peak memory by count of events", "MiB", peaks));
    rows
}
