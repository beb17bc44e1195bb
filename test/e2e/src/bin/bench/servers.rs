//! Measures Debian's nginx and Redis under the policies that `wasmlsm learn` writes for them.
//!
//! Both runtimes' servers run at once and are loaded in turn, each for a moment. The machine's speed
//! drifts by more within a minute than the two differ.

use std::fs;

use wasmlsm_e2e::debian::{self, Program, Service};
use wasmlsm_e2e::{Session, run};

use crate::cgroup_programs::AttachedElsewhere;
use crate::row::Target::AtLeast;
use crate::row::{Row, sampler};
use crate::runtimes::{BenchSetup, RUNC, WASMLSM};

const ROUNDS: usize = 31;
const RUNC_BESIDE: &str = "runc, beside cgroup programs";

/// Loads a running server for about a second, and returns its rate.
type Load = fn(&Service) -> f64;

fn wrk(service: &Service, header: &str) -> f64 {
    let url = format!("http://127.0.0.1:{}/", service.port);
    let outcome = run(debian::command(&["wrk", "-t1", "-c16", "-d1s", "-H", header, &url]));
    // The log is in memory, and grows by a line for each request.
    fs::write(service.path("/var/log/nginx/access.log"), "").expect("nginx has made its log");
    let report = outcome.ok();
    assert!(!report.contains("Non-2xx") && !report.contains("Socket errors"), "{report}");
    let rate = report.lines().find_map(|line| line.strip_prefix("Requests/sec:"));
    rate.and_then(|rate| rate.trim().parse().ok()).expect(report)
}

fn redis_benchmark(service: &Service) -> f64 {
    let line = format!("redis-benchmark -p {} -c 16 -n 50000 -t set --csv", service.port);
    let outcome = run(debian::command(&Vec::from_iter(line.split(' '))));
    let report = outcome.ok();
    let rate = report.lines().find_map(|line| line.strip_prefix("\"SET\",\""));
    rate.and_then(|rest| rest.split('"').next()?.parse().ok()).expect(report)
}

fn start_under_runc(program: Program) -> (Service, Session) {
    let service = Service::install(program).on_port(program.port() + 100);
    let session = service.start(&service.task().flags("--runtime io.containerd.runc.v2"));
    (service, session)
}

/// Returns a row for each of `loads`.
fn compare(program: Program, loads: &[(&str, Load)]) -> Vec<Row> {
    let confined = Service::install(program);
    let session = confined.start(&confined.task().with("policy-inline", &confined.learn()));
    let (plain, plain_session) = start_under_runc(program);
    let measure = |&(work, load): &(&str, Load)| {
        let both = vec![sampler(WASMLSM, || load(&confined)), sampler(RUNC, || load(&plain))];
        Row::warm(work, "a second", ROUNDS, both).ratio(WASMLSM, RUNC, AtLeast(0.97))
    };
    let rows = loads.iter().map(measure).collect();
    confined.stop(session);
    plain.stop(plain_session);
    rows
}

pub fn nginx(_: &BenchSetup) -> Vec<Row> {
    let kept: Load = |service| wrk(service, "Connection: keep-alive");
    let closed: Load = |service| wrk(service, "Connection: close");
    let loads = [("nginx", kept), ("nginx, a connection for each request", closed)];
    let mut rows = compare(Program::Nginx, &loads);

    // A new connection passes through more of the cgroup hooks than any other request.
    let (service, session) = start_under_runc(Program::Nginx);
    let beside = || {
        let _programs = AttachedElsewhere::new();
        closed(&service)
    };
    let both = vec![sampler(RUNC_BESIDE, beside), sampler(RUNC, || closed(&service))];
    let row = Row::warm("The same, as another task of the node", "a second", 21, both);
    rows.push(row.ratio(RUNC_BESIDE, RUNC, AtLeast(0.99)));
    service.stop(session);
    rows
}

pub fn redis(_: &BenchSetup) -> Vec<Row> {
    compare(Program::Redis, &[("Redis", redis_benchmark)])
}
