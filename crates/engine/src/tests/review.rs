//! The reservation of disk space under review.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;

use crate::review::{ReviewClient, serve};

#[test]
fn writes_use_up_a_grant_and_then_fail_if_the_supervisor_refuses_more() {
    let (guest_end, supervisor_end) = UnixStream::pair().unwrap();
    let supervisor = std::thread::spawn(move || {
        let mut requests = 0;
        let grant_once = |_| {
            requests += 1;
            (requests == 1).then_some(1_000_000)
        };
        serve(&supervisor_end, grant_once).unwrap();
        requests
    });
    let client = Arc::new(ReviewClient::new(guest_end));
    let errors = [(); 3].map(|()| client.reserve_write(400_000).err());
    assert_eq!(errors, [None, None, Some(ErrorCode::InsufficientSpace)]);
    drop(client);
    assert_eq!(supervisor.join().unwrap(), 2);
}
