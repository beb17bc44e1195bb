//! HTTP components under load from wrk, which has the same processors.

use std::cell::RefCell;

use wasmlsm_e2e::{eventually, must, paths, run};

use crate::contender::*;
use crate::row::Target::{AtLeast, AtMost};
use crate::row::{Row, Series};

const REUSING: &str = "wasmlsm, with reuse";

/// Starts a server, and returns its requests a second with the 99th percentile in milliseconds.
fn load(contender: &Contender, app: App, path: &str, body: &str) -> (f64, f64) {
    let server = contender.detach(app, "serve");
    let tasks = must("ctr task list");
    let row = tasks.lines().find_map(|row| row.strip_prefix(&format!("{} ", server.0)));
    let pid = row.and_then(|row| row.split_whitespace().next()).expect("the task is listed");
    let (inside, url) =
        (format!("nsenter --net -t {pid}"), format!("http://127.0.0.1:8080/{path}"));
    must(&format!("{inside} ip link set lo up"));
    eventually("it answers", || run(format!("{inside} curl -s {url}").split(' ')).stdout == body);

    must(&format!("{inside} wrk -t1 -c16 -d1s {url}"));
    let report = must(&format!("{inside} wrk -t1 -c16 -d4s --latency {url}"));
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let figure = |label: &str| {
        let text = report.lines().find_map(|line| line.trim().strip_prefix(label)).expect(label);
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let scale = [("us", 1e-3), ("s", 1e3)].iter().find(|own| own.0 == unit).map(|own| own.1);
        number.trim().parse::<f64>().expect("a number") * scale.unwrap_or(1.0)
    };
    (figure("Requests/sec:"), figure("99%"))
}

/// The rates and the latencies.
fn compare(field: &Field, work: &str, load: impl Fn(&Contender) -> (f64, f64)) -> [Row; 2] {
    let mut all = field.pick(&[OURS, PEER_LAYER]);
    all.insert(1, field.ours().with(REUSING, "http-reuse", "1000"));
    let latencies = RefCell::new(Vec::new());
    let rate = |contender: &Contender| {
        let (rate, latency) = load(contender);
        latencies.borrow_mut().push((contender.name, latency));
        rate
    };
    let rates = Row::alternate(work, "a second", 5, each(all, rate));
    let latencies = latencies.into_inner();
    let of = |Series { name, .. }: &Series| {
        Series::new(name, latencies.iter().filter(|own| own.0 == name).map(|own| own.1).collect())
    };
    let series = rates.series.iter().map(of).collect();
    [rates, Row::new(&format!("{work}: p99"), "ms", series)]
}

pub fn small(field: &Field) -> Vec<Row> {
    let app = App::import("server", &paths::guests().join("server.wasm"));
    let [rates, latencies] =
        compare(field, "HTTP, small component", |own| load(own, app, "say+hello", "ok hello"));
    vec![
        rates.ratio(OURS, PEER_LAYER, AtLeast(1.2)).charted(),
        latencies.ratio(OURS, PEER_LAYER, AtMost(1.0)),
    ]
}

pub fn python(field: &Field) -> Vec<Row> {
    let app = App::import("python", &paths::tool("python/app.wasm"));
    let [rates, latencies] =
        compare(field, "HTTP, Python component", |own| load(own, app, "", "hello"));
    vec![rates.ratio(REUSING, PEER_LAYER, AtLeast(10.0)).charted(), latencies]
}
