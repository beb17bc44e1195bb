//! Measures HTTP components under load from wrk, which shares the processors with the server.

use std::cell::RefCell;

use wasmlsm_e2e::{eventually, paths, run, run_ok};

use crate::row::Target::{AtLeast, AtMost};
use crate::row::{Row, Series};
use crate::runtimes::*;

const REUSING: &str = "wasmlsm, with reuse";

/// Starts a server and loads it. Returns the requests per second and the 99th percentile latency in
/// milliseconds.
fn load(runtime: &Runtime, app: App, path: &str, body: &str) -> (f64, f64) {
    let server = runtime.detach(app, "serve");
    let tasks = run_ok("ctr task list");
    let row = tasks.lines().find_map(|row| row.strip_prefix(&format!("{} ", server.0)));
    let pid = row.and_then(|row| row.split_whitespace().next()).expect("the task is listed");
    let (nsenter, url) =
        (format!("nsenter --net -t {pid}"), format!("http://127.0.0.1:8080/{path}"));
    run_ok(&format!("{nsenter} ip link set lo up"));
    eventually("the server answers", || {
        run(format!("{nsenter} curl -s {url}").split(' ')).stdout == body
    });

    run_ok(&format!("{nsenter} wrk -t1 -c16 -d1s {url}"));
    let report = run_ok(&format!("{nsenter} wrk -t1 -c16 -d4s --latency {url}"));
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let parse_value = |label: &str| {
        let text = report.lines().find_map(|line| line.trim().strip_prefix(label)).expect(label);
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale =
            [("us", 1e-3), ("s", 1e3)].iter().find(|scale| scale.0 == unit).map(|scale| scale.1);
        number.trim().parse::<f64>().expect("a number") * scale.unwrap_or(1.0)
    };
    (parse_value("Requests/sec:"), parse_value("99%"))
}

/// Returns one row of request rates and one of latencies.
fn compare(setup: &BenchSetup, work: &str, load: impl Fn(&Runtime) -> (f64, f64)) -> [Row; 2] {
    let mut all = setup.pick(&[WASMLSM, PEER_LAYER]);
    all.insert(1, setup.wasmlsm().with(REUSING, "http-reuse", "1000"));
    let latencies = RefCell::new(Vec::new());
    let rate = |runtime: &Runtime| {
        let (rate, latency) = load(runtime);
        latencies.borrow_mut().push((runtime.name, latency));
        rate
    };
    let rates = Row::alternate(work, "a second", 5, samplers_for(all, rate));
    let latencies = latencies.into_inner();
    let latency_series = |Series { name, .. }: &Series| {
        Series::new(
            name,
            latencies.iter().filter(|sample| sample.0 == name).map(|sample| sample.1).collect(),
        )
    };
    let series = rates.series.iter().map(latency_series).collect();
    [rates, Row::new(&format!("{work}: p99"), "ms", series)]
}

pub fn small(setup: &BenchSetup) -> Vec<Row> {
    let app = App::import("server", &paths::guests().join("server.wasm"));
    let [rates, latencies] = compare(setup, "HTTP, small component", |runtime| {
        load(runtime, app, "say+hello", "ok hello")
    });
    vec![
        rates.ratio(WASMLSM, PEER_LAYER, AtLeast(1.2)).charted(),
        latencies.ratio(WASMLSM, PEER_LAYER, AtMost(1.0)),
    ]
}

pub fn python(setup: &BenchSetup) -> Vec<Row> {
    let app = App::import("python", &paths::tool("python/app.wasm"));
    let [rates, latencies] =
        compare(setup, "HTTP, Python component", |runtime| load(runtime, app, "", "hello"));
    vec![rates.ratio(REUSING, PEER_LAYER, AtLeast(10.0)).charted(), latencies]
}
