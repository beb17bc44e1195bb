//! The `wasmlsm` command, with no containerd.

use std::fs;

use wasmlsm_e2e::{Tree, paths};

use crate::contender::Field;
use crate::row::Target::{AtMost, Unset};
use crate::row::{Row, Series, answer, sampler, timed};

/// A program whose own folders are in `home`. No word of `line` has a space in it.
fn at_home(home: &Tree, line: &str) -> Vec<String> {
    let line = format!("env HOME={} {line}", home.root().display());
    line.split_whitespace().map(String::from).collect()
}

fn wasmlsm(home: &Tree, arguments: &str) -> Vec<String> {
    at_home(home, &format!("wasmlsm {arguments}"))
}

fn probe(home: &Tree, flags: &str, operation: &str) -> Vec<String> {
    let module = paths::guests().join("probe.wasm");
    let data = home.path("data");
    let start = format!("run {} --dir {} {flags} --", module.display(), data.display());
    [wasmlsm(home, &start), vec![operation.into()]].concat()
}

fn probe_in_wasmtime(home: &Tree, program: &str, operation: &str) -> Vec<String> {
    let module = paths::guests().join("probe.wasm");
    let start = format!("{program} run --dir {} {}", home.path("data").display(), module.display());
    [at_home(home, &start), vec![operation.into()]].concat()
}

/// The workloads that have been published for Wasm under Landlock.
pub fn published(field: &Field) -> Vec<Row> {
    let home = Tree::new("data/");
    let mut work = vec![("sorting 10,000 numbers".to_owned(), "sort 10000".to_owned())];
    for (name, kilobytes) in
        [("0 bytes", 0), ("100 KB", 100), ("1 MB", 1000), ("10 MB", 10_000), ("100 MB", 100_000)]
    {
        let file = home.path(&format!("data/{kilobytes}"));
        fs::write(&file, vec![b'x'; kilobytes * 1000]).expect("there is room");
        work.push((format!("reading {name}"), format!("slurp {}", file.display())));
    }
    let rule = format!("--fs-allow {}:ro", home.path("data").display());
    let measure = |(name, operation): (String, String)| {
        let plain = |program| ("Wasmtime", probe_in_wasmtime(&home, program, &operation));
        let plain = field.wasmtime.as_deref().map(plain);
        let lines = [
            ("Landlock", probe(&home, &rule, &operation)),
            ("no Landlock", probe(&home, &format!("{rule} --no-landlock"), &operation)),
            ("native", vec!["env".into(), "probe".into(), operation]),
        ];
        let all = lines.into_iter().chain(plain).map(|(name, line)| {
            answer(&timed(&line).1);
            sampler(name, move || timed(&line).0)
        });
        Row::alternate(&format!("`wasmlsm run`, {name}"), "ms", 41, all.collect())
            .ratio("Landlock", "no Landlock", Unset)
            .ratio("Landlock", "Wasmtime", AtMost(1.0))
    };
    work.into_iter().map(measure).collect()
}

/// A file of `count` records about 10,000 files, each made from a real record.
fn log(home: &Tree, count: usize) -> String {
    let file = home.path("data/NAME").display().to_string();
    timed(&probe(home, "--audit --name seed", &format!("read {file}")));
    let records = timed(&wasmlsm(home, "audit --json seed")).1;
    let (start, record) = records.split_once('\n').expect("it has two records");
    let name = |index: usize| format!("{}/{}", index % 100, index % 10_000);
    let lines = (0..count).map(|index| record.replace("NAME", &name(index)) + "\n");
    format!("{start}\n{}", String::from_iter(lines))
}

/// What ten times the input costs.
pub fn growth(_: &Field) -> Vec<Row> {
    let home = Tree::new("data/NAME=x");
    let saved = |name: String, text: String| {
        fs::write(home.path(&name), text).expect("there is room");
        home.path(&name).display().to_string()
    };
    let tenfold = |work: &str, usual: usize, line: &dyn Fn(usize) -> Vec<String>| {
        let names = [usual, usual * 10].map(|count| count.to_string());
        let all = [(&names[0], line(usual)), (&names[1], line(usual * 10))]
            .map(|(name, line)| sampler(name, move || timed(&line).0));
        Row::warm(work, "ms", 3, all.into()).ratio(&names[1], &names[0], AtMost(11.0))
    };
    let learn = |count| format!("learn {}", saved(format!("{count}.log"), log(&home, count)));
    let document = |count| {
        let rules = String::from_iter((0..count).map(|name| format!("    - /data/{name}:rw\n")));
        saved(format!("{count}.yaml"), format!("allow:\n  fs:\n{rules}"))
    };
    let pattern = |count: usize| {
        home.add(&String::from_iter((0..count).map(|name| format!("data/{count}/{name}=x "))));
        probe(&home, &format!("--fs-allow {}/{count}/*:R", home.path("data").display()), "say x")
    };
    let mut rows = vec![
        tenfold("`wasmlsm check`, by count of rules", 5000, &|count| {
            wasmlsm(&home, &format!("check {}", document(count)))
        }),
        tenfold("`wasmlsm run`, by matches of a pattern", 2000, &pattern),
        tenfold("`wasmlsm learn`, by count of events", 100_000, &|count| {
            wasmlsm(&home, &learn(count))
        }),
    ];
    let peak = |count: usize| {
        let kept = home.path("peak").display().to_string();
        let time = ["time", "-f", "%M", "-o", &kept].map(String::from);
        timed(&[time.into(), wasmlsm(&home, &learn(count))].concat());
        let kibibytes: f64 = home.read("peak").trim().parse().expect("a number");
        Series::new(&count.to_string(), vec![kibibytes / 1024.0])
    };
    let peaks = [100_000, 1_000_000].map(peak).into();
    rows.push(Row::new("`wasmlsm learn`, peak memory by count of events", "MiB", peaks));
    rows
}
