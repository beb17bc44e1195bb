//! Measures HTTP components under load from wrk, which shares the processors with the server.

use std::path::Path;
use std::process::{Child, Command, Stdio};

use wasmlsm_e2e::{eventually, paths, run, run_ok};

use crate::row::Target::{AtLeast, AtMost, Unset};
use crate::row::{Row, Series, sampler};
use crate::runtimes::*;

const REUSING: &str = "wasmlsm, with reuse";
const SERVE: &str = "wasmtime serve";
const SERVE_REUSING: &str = "wasmtime serve, with reuse";
const REUSE: &str = "1000";

/// The path to ask for, and the body that the server must answer with.
type Exchange = (&'static str, &'static str);
const SAY_HELLO: Exchange = ("say+hello", "ok hello");

/// A label, and a function that starts a server and returns the result of [`load`].
type Server<'a> = (&'static str, Box<dyn Fn() -> (f64, f64) + 'a>);

/// Loads the server in the network namespace of `pid`. Returns the requests per second and the 99th
/// percentile latency in milliseconds.
fn load(pid: &str, (path, body): Exchange) -> (f64, f64) {
    let (nsenter, url) =
        (format!("nsenter --net -t {pid}"), format!("http://127.0.0.1:8080/{path}"));
    eventually("the server answers", || {
        run_ok(&format!("{nsenter} ip link set lo up"));
        run(format!("{nsenter} curl -s {url}").split(' ')).stdout == body
    });

    run_ok(&format!("{nsenter} wrk -t1 -c16 -d1s {url}"));
    let report = run_ok(&format!("{nsenter} wrk -t1 -c16 -d3s --latency {url}"));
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

fn in_shim(runtime: Runtime, app: App, exchange: Exchange) -> Server<'static> {
    let name = runtime.name;
    let serve = move || {
        let server = runtime.detach(app, "serve");
        let tasks = run_ok("ctr task list");
        let row = tasks.lines().find_map(|row| row.strip_prefix(&format!("{} ", server.id)));
        load(row.and_then(|row| row.split_whitespace().next()).expect("it is listed"), exchange)
    };
    (name, Box::new(serve))
}

/// wasmlsm with a new instance for each request and with reuse, and the shims among `others`.
fn in_shims(
    setup: &BenchSetup,
    others: &[&str],
    app: App,
    exchange: Exchange,
) -> Vec<Server<'static>> {
    let own = [setup.wasmlsm(), setup.wasmlsm().with(REUSING, "http-reuse", REUSE)];
    own.into_iter()
        .chain(setup.pick(others))
        .map(|runtime| in_shim(runtime, app, exchange))
        .collect()
}

struct KilledOnDrop(Child);

impl Drop for KilledOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// `wasmtime serve`, if it is being measured, with instances that each handle `requests`.
fn in_wasmtime<'a>(
    setup: &'a BenchSetup,
    (name, requests): (&'static str, &'static str),
    component: &'a Path,
    exchange: Exchange,
) -> Option<Server<'a>> {
    let program = setup.wasmtime.as_deref()?;
    let serve = move || {
        let mut command = Command::new("unshare");
        command.args(["--net", program, "serve", "-Scli", "--max-instance-reuse-count", requests]);
        let started = command.arg(component).env("HOME", "/run").stderr(Stdio::null()).spawn();
        let server = KilledOnDrop(started.expect("Wasmtime starts"));
        load(&server.0.id().to_string(), exchange)
    };
    Some((name, Box::new(serve)))
}

/// Returns one row of request rates and one of latencies.
fn compare(work: &str, servers: &[Server<'_>]) -> [Row; 2] {
    let mut latencies = vec![Vec::new(); servers.len()];
    let samplers = servers.iter().zip(&mut latencies).map(|((name, serve), latencies)| {
        sampler(name, move || {
            let (rate, latency) = serve();
            latencies.push(latency);
            rate
        })
    });
    let rates = Row::alternate(work, "a second", 5, samplers.collect());
    let series =
        servers.iter().zip(latencies).map(|((name, _), samples)| Series::new(name, samples));
    [rates, Row::new(&format!("{work}: p99"), "ms", series.collect())]
}

pub fn small(setup: &BenchSetup) -> Vec<Row> {
    let app = App::import("server", &paths::guests().join("server.wasm"));
    let [rates, latencies] =
        compare("HTTP, small component", &in_shims(setup, &[PEER_LAYER], app, SAY_HELLO));
    vec![
        rates.ratio(WASMLSM, PEER_LAYER, AtLeast(2.0)).charted(),
        latencies.ratio(WASMLSM, PEER_LAYER, AtMost(1.0)),
    ]
}

pub fn python(setup: &BenchSetup) -> Vec<Row> {
    let app = App::import("python", &paths::tool("python/app.wasm"));
    let [rates, latencies] =
        compare("HTTP, Python component", &in_shims(setup, &[PEER_LAYER], app, ("", "hello")));
    let rates = rates.ratio(WASMLSM, PEER_LAYER, AtLeast(2.0));
    vec![
        rates.ratio(REUSING, PEER_LAYER, AtLeast(10.0)).charted(),
        latencies.ratio(WASMLSM, PEER_LAYER, AtMost(1.0)),
    ]
}

pub fn p3(setup: &BenchSetup) -> Vec<Row> {
    let component = paths::guests().join("p3-server.wasm");
    let mut servers = in_shims(setup, &[], App::import("p3", &component), SAY_HELLO);
    for reuse in [(SERVE, "1"), (SERVE_REUSING, REUSE)] {
        servers.extend(in_wasmtime(setup, reuse, &component, SAY_HELLO));
    }
    let [rates, latencies] = compare("HTTP, WASI 0.3 component", &servers);
    let rates =
        rates.ratio(WASMLSM, SERVE, AtLeast(1.0)).ratio(REUSING, SERVE_REUSING, AtLeast(1.0));
    vec![rates.charted(), latencies.ratio(WASMLSM, SERVE, Unset)]
}

/// Compares a Spin application with its only component on its own.
pub fn spin(setup: &BenchSetup) -> Vec<Row> {
    let component = paths::guests().join("server.wasm");
    let runtime =
        setup.pick(&[WASMLSM_LAYER]).remove(0).with(WASMLSM_LAYER, "http-listen", "*:8080");
    let (_, serve) = in_shim(runtime, App::import_spin("spin", &component), SAY_HELLO);
    let mut servers = vec![(WASMLSM, serve)];
    servers.extend(in_wasmtime(setup, (SERVE, "1"), &component, SAY_HELLO));
    let [rates, latencies] = compare("HTTP, Spin application", &servers);
    vec![
        rates.ratio(WASMLSM, SERVE, AtLeast(1.0)).charted(),
        latencies.ratio(WASMLSM, SERVE, Unset),
    ]
}
