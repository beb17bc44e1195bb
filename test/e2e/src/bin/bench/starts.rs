//! How long `ctr run --rm` takes.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};
use std::{fs, thread};

use wasmlsm_e2e::{node, paths, run};

use crate::contender::*;
use crate::row::Target::{AtLeast, AtMost, Unset};
use crate::row::{Row, Series, attempt, sampler, timed};

fn greet(contender: &Contender) -> f64 {
    let (spent, output) = timed(&contender.run(PROBE, "say hello"));
    assert_eq!(output, "ok hello", "from {}", contender.name);
    spent
}

pub fn small(field: &Field) -> Vec<Row> {
    const LAYERS: &str = "Landlock and seccomp";
    let restrict = |rules: &str| timed(&[&field.restrict, rules]).1.parse().expect("a number");
    let start = Row::warm("Start of a small guest", "ms", 41, each(field.all(), greet))
        .ratio(OURS, PEER, AtMost(0.65))
        .ratio(OURS_LAYER, PEER_LAYER, AtMost(0.9))
        .ratio(OURS, RUNC, AtMost(0.6))
        .ratio(OURS, STOCK, Unset);

    let ten = ten_rules(&field.data.root().to_string_lossy());
    let mut both = each(field.pick(&[OURS]), greet);
    both.push(sampler(LAYERS, || restrict(&ten)));
    let share = Row::warm("Share of a start", "ms", 21, both).ratio(LAYERS, OURS, AtMost(0.03));

    // The names are short, since the rules must fit in one argument.
    field.data.add(&String::from_iter((0..10_000).map(|name| format!("f{name}=x "))));
    std::env::set_current_dir(field.data.root()).expect("it is a folder");
    let (mut layers, mut whole) = (Vec::new(), Vec::new());
    for (name, count) in [("100", 100), ("1,000", 1000), ("10,000", 10_000)] {
        let rules = |at| String::from_iter((0..count).map(|name| format!("{at}f{name}:R;")));
        let (here, ours) = (rules(""), field.ours().with(name, "fs-allow", &rules("data/")));
        layers.push(sampler(name, move || restrict(&here)));
        whole.extend(each(vec![ours], greet));
    }
    let by_rules = |what, all| {
        Row::warm(&format!("{what}, by count of rules"), "ms", 9, all)
            .ratio("1,000", "100", AtMost(11.0))
            .ratio("10,000", "1,000", AtMost(11.0))
    };
    vec![start.charted(), share, by_rules(LAYERS, layers), by_rules("Start", whole)]
}

fn esbuild() -> impl Fn(&Contender) -> f64 + Copy {
    let app = App::import("esbuild", &paths::tool("esbuild/esbuild.wasm"));
    move |contender| timed(&contender.run(app, "--version")).0
}

pub fn large(field: &Field) -> Vec<Row> {
    let all = each(field.pick(&[OURS, OURS_LAYER, PEER, PEER_LAYER]), esbuild());
    let row = Row::warm("Start of esbuild", "ms", 5, all).ratio(OURS, PEER, AtMost(0.02)).ratio(
        OURS_LAYER,
        PEER_LAYER,
        AtMost(0.3),
    );
    vec![row.charted()]
}

pub fn cold(field: &Field) -> Vec<Row> {
    const TEN: &str = "wasmlsm, 10 at once";
    let (start, mut compiles) = (esbuild(), Vec::new());
    let empty = || drop(fs::remove_dir_all(node::CACHE));
    let mut all = each(field.pick(&[OURS, PEER]), |contender| {
        empty();
        start(contender)
    });
    all.push(sampler(TEN, || {
        empty();
        let (ours, mut compilers, began) = (field.ours(), BTreeSet::new(), Instant::now());
        thread::scope(|scope| {
            let tasks = [(); 10].map(|()| scope.spawn(|| start(&ours)));
            while !tasks.iter().all(|task| task.is_finished()) {
                let found = run(["pgrep", "-x", "wasmlsm-compile"]).stdout;
                compilers.extend(found.lines().map(String::from));
                thread::sleep(Duration::from_millis(250));
            }
        });
        compiles.push(compilers.len() as f64);
        began.elapsed().as_secs_f64() * 1e3
    }));
    let row = Row::alternate("Start of esbuild, cold cache", "ms", 3, all)
        .ratio(OURS, PEER, AtMost(1.05))
        .ratio(TEN, OURS, Unset);
    vec![row, Row::new("Compilers seen", "processes", vec![Series::new(TEN, compiles)])]
}

/// Under load, runwasi's shims now and then lose a race within libcontainer. That start is repeated.
fn greet_under_load(contender: &Contender) {
    let start = || attempt(&contender.run(PROBE, "say hello")).1;
    let mut outcome = start();
    let is_peer = [PEER, PEER_LAYER].contains(&contender.name);
    if is_peer && outcome.stderr.contains("expected: IntermediateReady") {
        eprintln!("A start is repeated for {}: {}", contender.name, outcome.stderr.trim());
        outcome = start();
    }
    assert_eq!(outcome.ok(), "ok hello", "from {}", contender.name);
}

pub fn burst(field: &Field) -> Vec<Row> {
    let rate = |contender: &Contender| {
        greet(contender);
        let began = Instant::now();
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..25).for_each(|_| greet_under_load(contender)));
            }
        });
        200.0 / began.elapsed().as_secs_f64()
    };
    let all = each(field.pick(&[OURS, OURS_LAYER, RUNC, PEER, PEER_LAYER]), rate);
    let row = Row::alternate("200 starts, 8 at a time", "a second", 3, all)
        .ratio(OURS, PEER, AtLeast(1.5))
        .ratio(OURS_LAYER, PEER_LAYER, AtLeast(1.5));
    vec![row]
}
