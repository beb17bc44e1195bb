//! Work that the guest times itself.

use crate::contender::*;
use crate::row::Target::{AtLeast, AtMost};
use crate::row::{Row, answer, timed};

fn milliseconds(operation: &str) -> impl Fn(&Contender) -> f64 + Copy {
    move |contender| answer(&timed(&contender.run(PROBE, operation)).1) / 1e6
}

pub fn files(field: &Field) -> Vec<Row> {
    const AUDIT: &str = "wasmlsm, audit mode";
    let reads = milliseconds("reads /data/1 50000");
    let all = each(field.pick(&[OURS, RUNC, STOCK, PEER]), reads);
    let row = Row::alternate("50,000 × open, read, close", "ms", 7, all)
        .ratio(PEER, OURS, AtLeast(15.0))
        .ratio(OURS, RUNC, AtMost(2.0));
    // These differ by less than one sample does from the next, so they take many rounds.
    let modes = each(vec![field.ours(), field.ours().with(AUDIT, "mode", "audit")], reads);
    let audit = Row::alternate("50,000 × open, read, close, by mode", "ms", 41, modes);
    vec![row.charted(), audit.ratio(AUDIT, OURS, AtMost(1.3))]
}

pub fn compute(field: &Field) -> Vec<Row> {
    let all = each(field.pick(&[OURS, RUNC, STOCK, PEER]), milliseconds("sort 300000"));
    vec![Row::alternate("Sorting 300,000 numbers", "ms", 21, all).ratio(OURS, PEER, AtMost(1.02))]
}
