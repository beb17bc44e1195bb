//! Makes a single ttrpc call on a dedicated connection. The ttrpc library's client is not used,
//! because it starts threads that poll.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use containerd_shim::protos::protobuf::Message;
use containerd_shim::protos::ttrpc::proto::MESSAGE_HEADER_LENGTH;
use containerd_shim::protos::ttrpc::{MessageHeader, Request, Response};

/// Sends `request` and reads the response. Each read and write may take up to `timeout`.
pub fn call(mut server: UnixStream, request: &Request, timeout: Duration) -> io::Result<Response> {
    let request = request.write_to_bytes()?;
    let header = MessageHeader::new_request(1, request.len().try_into().map_err(io::Error::other)?);
    server.set_write_timeout(Some(timeout))?;
    server.set_read_timeout(Some(timeout))?;
    server.write_all(&[header.into(), request].concat())?;
    let mut header = [0; MESSAGE_HEADER_LENGTH];
    server.read_exact(&mut header)?;
    let mut body = vec![0; MessageHeader::from(header).length as usize];
    server.read_exact(&mut body)?;
    Ok(Response::parse_from_bytes(&body)?)
}
