//! Measures file access and computation. The guest times itself, so start-up is not included.

use crate::row::Target::{AtLeast, AtMost};
use crate::row::{Row, parse_probe_number, timed};
use crate::runtimes::*;

fn milliseconds(operation: &str) -> impl Fn(&Runtime) -> f64 + Copy {
    move |runtime| parse_probe_number(&timed(&runtime.run(PROBE, operation)).1) / 1e6
}

pub fn files(setup: &BenchSetup) -> Vec<Row> {
    const AUDIT: &str = "wasmlsm, audit mode";
    let reads = milliseconds("reads /data/1 50000");
    let all = samplers_for(setup.pick(&[WASMLSM, RUNC, STOCK, PEER]), reads);
    let row = Row::alternate("50,000 × open, read, close", "ms", 7, all)
        .ratio(PEER, WASMLSM, AtLeast(15.0))
        .ratio(WASMLSM, RUNC, AtMost(2.0));
    // The two modes differ by less than the noise between samples, so they need many rounds.
    let modes =
        samplers_for(vec![setup.wasmlsm(), setup.wasmlsm().with(AUDIT, "mode", "audit")], reads);
    let audit = Row::alternate("50,000 × open, read, close, by mode", "ms", 41, modes);
    vec![row.charted(), audit.ratio(AUDIT, WASMLSM, AtMost(1.3))]
}

pub fn compute(setup: &BenchSetup) -> Vec<Row> {
    let all = samplers_for(setup.pick(&[WASMLSM, RUNC, STOCK, PEER]), milliseconds("sort 300000"));
    vec![Row::alternate("Sorting 300,000 numbers", "ms", 21, all).ratio(
        WASMLSM,
        PEER,
        AtMost(1.02),
    )]
}
