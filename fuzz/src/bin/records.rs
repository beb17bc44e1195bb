//! Fuzzes the path from the bytes of audit records and log messages to a learned policy. A guest
//! that has escaped the Wasm sandbox can forge these bytes.

#![no_main]

use wasmlsm_audit::learn::Learner;
use wasmlsm_audit::text::{self, Line};
use wasmlsm_policy::{Policy, printable};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for (by_function, max_rules) in [(true, None), (false, Some(2))] {
        let mut learner = Learner::new(Policy::default(), by_function);
        let _ = text::read(bytes, |line| {
            let (Line::Record(event) | Line::Message(event)) = line else { return Ok(()) };
            assert_eq!(printable(&event.to_string()), event.to_string());
            learner.observe(&event).map_err(std::io::Error::other)
        });
        if let Ok(learned) = learner.finish(max_rules) {
            wasmlsm_fuzz::assert_survives_saving(&learned.policy);
        }
    }
});
