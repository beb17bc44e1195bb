//! Measures how long `ctr run --rm` takes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use wasmlsm_e2e::{node, paths, run};

use crate::row::Target::{AtLeast, AtMost, Unset};
use crate::row::{Row, Series, sampler, timed, try_timed};
use crate::runtimes::*;

fn time_hello(runtime: &Runtime) -> f64 {
    let (elapsed, output) = timed(&runtime.run(PROBE, "say hello"));
    assert_eq!(output, "ok hello", "from {}", runtime.name);
    elapsed
}

pub fn small(setup: &BenchSetup) -> Vec<Row> {
    const NO_SHIM: &str = "containerd alone";
    const LAYERS: &str = "Landlock and seccomp";
    let restrict = |rules: &str| timed(&[&setup.restrict, rules]).1.parse().expect("a number");
    let all = setup.pick(&[WASMLSM, WASMLSM_LAYER, OLDER, RUNC, PEER, PEER_LAYER]);
    let mut all = samplers_for(all, time_hello);
    // `ctr` and containerd make and remove the container, and find no shim to run it.
    let without_shim = setup.wasmlsm().without_shim();
    all.push(sampler(NO_SHIM, move || {
        let (elapsed, outcome) = try_timed(&without_shim.run(PROBE, "say hello"));
        outcome.assert_fails_with("failed to start shim");
        elapsed
    }));
    let start = Row::warm("Start of a small guest", "ms", 61, all)
        .ratio(WASMLSM_LAYER, PEER_LAYER, AtMost(0.65))
        .ratio(WASMLSM_LAYER, RUNC, AtMost(0.45))
        .ratio(WASMLSM, PEER, AtMost(0.65))
        .ratio(WASMLSM, OLDER, AtMost(1.0))
        .ratio(NO_SHIM, PEER_LAYER, Unset);

    let ten = ten_rules(&setup.data.root().to_string_lossy());
    let mut both = samplers_for(setup.pick(&[WASMLSM]), time_hello);
    both.push(sampler(LAYERS, || restrict(&ten)));
    let share = Row::warm("Share of a start", "ms", 21, both).ratio(LAYERS, WASMLSM, AtMost(0.03));

    // The file names are short because all the rules must fit in one command-line argument.
    setup.data.add(&String::from_iter((0..10_000).map(|name| format!("f{name}=x "))));
    std::env::set_current_dir(setup.data.root()).expect("the data directory exists");
    let (mut layers, mut full_starts) = (Vec::new(), Vec::new());
    for (name, count) in [("100", 100), ("1,000", 1000), ("10,000", 10_000)] {
        let rules =
            |prefix| String::from_iter((0..count).map(|name| format!("{prefix}f{name}:R;")));
        let (relative_rules, wasmlsm) =
            (rules(""), setup.wasmlsm().with(name, "fs-allow", &rules("data/")));
        layers.push(sampler(name, move || restrict(&relative_rules)));
        full_starts.extend(samplers_for(vec![wasmlsm], time_hello));
    }
    let by_rules = |label, all| {
        Row::warm(&format!("{label}, by count of rules"), "ms", 9, all)
            .ratio("1,000", "100", AtMost(11.0))
            .ratio("10,000", "1,000", AtMost(11.0))
    };
    vec![start.charted(), share, by_rules(LAYERS, layers), by_rules("Start", full_starts)]
}

fn esbuild() -> impl Fn(&Runtime) -> f64 + Copy {
    let app = App::import("esbuild", &paths::tool("esbuild/esbuild.wasm"));
    move |runtime| timed(&runtime.run(app, "--version")).0
}

pub fn large(setup: &BenchSetup) -> Vec<Row> {
    let all = samplers_for(setup.pick(&[WASMLSM, WASMLSM_LAYER, PEER, PEER_LAYER]), esbuild());
    let row = Row::warm("Start of esbuild", "ms", 5, all).ratio(WASMLSM, PEER, AtMost(0.02)).ratio(
        WASMLSM_LAYER,
        PEER_LAYER,
        AtMost(0.25),
    );
    vec![row.charted()]
}

pub fn cold(setup: &BenchSetup) -> Vec<Row> {
    const TEN: &str = "wasmlsm, 10 at once";
    let (start, mut compiles) = (esbuild(), Vec::new());
    let clear_cache = || drop(fs::remove_dir_all(node::CACHE));
    let mut all = samplers_for(setup.pick(&[WASMLSM, PEER]), |runtime| {
        clear_cache();
        start(runtime)
    });
    all.push(sampler(TEN, || {
        clear_cache();
        let (wasmlsm, mut compilers, start_time) =
            (setup.wasmlsm(), BTreeSet::new(), Instant::now());
        thread::scope(|scope| {
            let tasks = [(); 10].map(|()| scope.spawn(|| start(&wasmlsm)));
            while !tasks.iter().all(|task| task.is_finished()) {
                let found = run(["pgrep", "-x", "wasmlsm-compile"]).stdout;
                compilers.extend(found.lines().map(String::from));
                thread::sleep(Duration::from_millis(250));
            }
        });
        compiles.push(compilers.len() as f64);
        start_time.elapsed().as_secs_f64() * 1e3
    }));
    let row = Row::alternate("Start of esbuild, cold cache", "ms", 3, all)
        .ratio(WASMLSM, PEER, AtMost(1.05))
        .ratio(TEN, WASMLSM, Unset);
    vec![row, Row::new("Compilers seen", "processes", vec![Series::new(TEN, compiles)])]
}

/// Runs one task. Under load, runwasi's shims occasionally lose a race inside libcontainer, and
/// such a start is retried once.
fn hello_under_load(runtime: &Runtime) {
    let start = || try_timed(&runtime.run(PROBE, "say hello")).1;
    let mut outcome = start();
    let is_peer = [PEER, PEER_LAYER].contains(&runtime.name);
    if is_peer && outcome.stderr.contains("expected: IntermediateReady") {
        eprintln!("A start is repeated for {}: {}", runtime.name, outcome.stderr.trim());
        outcome = start();
    }
    assert_eq!(outcome.ok(), "ok hello", "from {}", runtime.name);
}

pub fn burst(setup: &BenchSetup) -> Vec<Row> {
    let rate = |runtime: &Runtime| {
        time_hello(runtime);
        let start_time = Instant::now();
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..25).for_each(|_| hello_under_load(runtime)));
            }
        });
        200.0 / start_time.elapsed().as_secs_f64()
    };
    let all = samplers_for(setup.pick(&[WASMLSM, WASMLSM_LAYER, RUNC, PEER, PEER_LAYER]), rate);
    let row = Row::alternate("200 starts, 8 at a time", "a second", 3, all)
        .ratio(WASMLSM, PEER, AtLeast(1.5))
        .ratio(WASMLSM_LAYER, PEER_LAYER, AtLeast(1.5));
    vec![row]
}
