//! Measures file access and computation. The guest times itself, so start-up is not included.

use crate::row::Target::{AtLeast, AtMost, Unset};
use crate::row::{Row, parse_probe_number, timed};
use crate::runtimes::*;

fn milliseconds(operation: &str) -> impl Fn(&Runtime) -> f64 + Copy {
    move |runtime| parse_probe_number(&timed(&runtime.run(PROBE, operation)).1) / 1e6
}

pub fn files(setup: &BenchSetup) -> Vec<Row> {
    const AUDIT: &str = "wasmlsm, audit mode";
    let reads = milliseconds("reads /data/1 50000");
    let mut all = setup.pick(&[WASMLSM, WASMLSM_NATIVE, RUNC]);
    all.insert(1, setup.wasmlsm().with(AUDIT, "mode", "audit"));
    let native = setup.pick(&[WASMLSM_NATIVE]).remove(0);
    // Without BPF, the `sys_exit` tracepoint is not attached for the start of the task.
    all.insert(3, native.with(NATIVE_WITHOUT_BPF, "bpf", "off"));
    let row = Row::alternate("50,000 × open, read, close", "ms", 41, samplers_for(all, reads))
        .ratio(WASMLSM, RUNC, AtMost(1.7))
        .ratio(WASMLSM_NATIVE, RUNC, AtMost(1.14))
        .ratio(NATIVE_WITHOUT_BPF, RUNC, Unset)
        .ratio(AUDIT, WASMLSM, AtMost(1.3));

    setup.data.add("out/a/b/c/d=text");
    let deep = milliseconds("reads /data/out/a/b/c/d 50000");
    let deep = samplers_for(setup.pick(&[WASMLSM, WASMLSM_NATIVE, RUNC]), deep);
    let deep = Row::alternate("The same, four directories down", "ms", 21, deep)
        .ratio(WASMLSM, RUNC, Unset)
        .ratio(WASMLSM_NATIVE, RUNC, Unset);

    // runwasi's shim hands each call to another thread, so it gets fewer of them.
    let few = samplers_for(setup.pick(&[WASMLSM, PEER]), milliseconds("reads /data/1 5000"));
    let few = Row::alternate("5,000 × open, read, close", "ms", 7, few);
    vec![row.charted(), deep, few.ratio(PEER, WASMLSM, AtLeast(15.0))]
}

pub fn compute(setup: &BenchSetup) -> Vec<Row> {
    let all = samplers_for(setup.pick(&[WASMLSM, RUNC, PEER]), milliseconds("sort 300000"));
    vec![Row::alternate("Sorting 300,000 numbers", "ms", 21, all).ratio(
        WASMLSM,
        PEER,
        AtMost(1.02),
    )]
}
