//! Parses containerd's request to the `start` action, and builds the reply.
//!
//! From version 2.3 on, containerd writes `BootstrapParams` to stdin and reads a `BootstrapResult`.
//! Older versions pass flags and an environment variable, write the runtime's options to stdin, and
//! read an address.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use containerd_shim::Flags;
use prost::Message;

use crate::containerd::Containerd;

/// The value of `LOG_LEVEL_DEBUG`. Lower levels are more verbose.
const DEBUG_LEVEL: i32 = -4;
/// The server offers `containerd.task.v2.Task`.
const TASK_API_VERSION: i32 = 2;

/// The fields of the request that the shim uses. The runtime's options are sent again with Create.
#[derive(Clone, PartialEq, Message)]
struct BootstrapParams {
    #[prost(string, tag = "1")]
    instance_id: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(int32, tag = "3")]
    log_level: i32,
    #[prost(string, tag = "5")]
    containerd_ttrpc_address: String,
    #[prost(string, tag = "6")]
    containerd_grpc_address: String,
    #[prost(string, tag = "9")]
    socket_dir: String,
}

#[derive(Clone, PartialEq, Message)]
struct BootstrapResult {
    #[prost(int32, tag = "1")]
    version: i32,
    #[prost(string, tag = "2")]
    address: String,
    #[prost(string, tag = "3")]
    protocol: String,
}

/// A request to start a shim, in either protocol.
#[derive(Debug)]
pub struct StartRequest {
    pub id: String,
    pub containerd: Containerd,
    pub events_address: String,
    pub debug: bool,
    socket_directory: Option<PathBuf>,
    wants_bootstrap_result: bool,
}

impl StartRequest {
    /// Parses a request in either protocol. `events_address` is the value of `TTRPC_ADDRESS`.
    pub fn parse(stdin: &[u8], flags: &Flags, events_address: String) -> Result<Self> {
        // An older containerd sends its options as an `Any`, whose two fields also decode as the
        // first two of `BootstrapParams`. Only real `BootstrapParams` have an address.
        let params = BootstrapParams::decode(stdin).ok();
        let request = match params.filter(|params| !params.containerd_grpc_address.is_empty()) {
            Some(params) => Self::from_params(params),
            None => Self::from_flags(flags, events_address),
        };
        let required = [
            ("container id", &request.id),
            ("namespace", &request.containerd.namespace),
            ("ttrpc address", &request.events_address),
        ];
        for (name, value) in required {
            ensure!(
                !value.is_empty(),
                "`start` was given no {name}\n{}",
                crate::containerd::usage()
            );
        }
        Ok(request)
    }

    fn from_params(params: BootstrapParams) -> Self {
        let path_of =
            |address: &str| crate::containerd::socket::path_of(address).display().to_string();
        Self {
            id: params.instance_id,
            containerd: Containerd {
                address: path_of(&params.containerd_grpc_address),
                namespace: params.namespace,
            },
            events_address: path_of(&params.containerd_ttrpc_address),
            debug: params.log_level <= DEBUG_LEVEL,
            socket_directory: (!params.socket_dir.is_empty()).then(|| params.socket_dir.into()),
            wants_bootstrap_result: true,
        }
    }

    fn from_flags(flags: &Flags, events_address: String) -> Self {
        let Flags { id, address, namespace, debug, .. } = flags;
        Self {
            id: id.clone(),
            containerd: Containerd { address: address.clone(), namespace: namespace.clone() },
            events_address,
            debug: *debug,
            socket_directory: None,
            wants_bootstrap_result: false,
        }
    }

    /// Returns the address of the server for `group`, which is a pod or a single container.
    pub fn socket_address(&self, group: &str) -> String {
        let Containerd { address, namespace } = &self.containerd;
        let default = containerd_shim::socket_address(address, namespace, group);
        match (&self.socket_directory, crate::containerd::socket::path_of(&default).file_name()) {
            (Some(directory), Some(name)) => format!("unix://{}", directory.join(name).display()),
            _ => default,
        }
    }

    /// Returns the reply that tells containerd that the server listens at `address`.
    pub fn reply(&self, address: String) -> Vec<u8> {
        if !self.wants_bootstrap_result {
            return address.into();
        }
        BootstrapResult { version: TASK_API_VERSION, address, protocol: "ttrpc".into() }
            .encode_to_vec()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn params() -> BootstrapParams {
        BootstrapParams {
            instance_id: "new".into(),
            namespace: "k8s.io".into(),
            log_level: 0,
            containerd_ttrpc_address: "unix:///c.sock.ttrpc".into(),
            containerd_grpc_address: "unix:///c.sock".into(),
            socket_dir: String::new(),
        }
    }

    fn without_flags(stdin: &[u8]) -> Result<StartRequest> {
        StartRequest::parse(stdin, &Flags::default(), String::new())
    }

    #[test]
    fn bootstrap_params_need_no_flag_and_no_variable() {
        for (log_level, debug) in [(-8, true), (-4, true), (0, false), (8, false)] {
            let stdin = BootstrapParams { log_level, ..params() }.encode_to_vec();
            let request = without_flags(&stdin).unwrap();
            assert_eq!((&*request.id, request.debug), ("new", debug));
            assert_eq!(request.events_address, "/c.sock.ttrpc");
            assert_eq!(
                request.socket_address("pod"),
                containerd_shim::socket_address("/c.sock", "k8s.io", "pod")
            );
            assert_eq!(request.reply("a".into()), b"\x08\x02\x12\x01a\x1a\x05ttrpc");
        }
    }

    #[test]
    fn the_options_of_an_older_containerd_are_not_taken_for_bootstrap_params() {
        let flags = Flags { id: "old".into(), namespace: "moby".into(), ..Flags::default() };
        for stdin in [&b""[..], b"\x0a\x04type\x12\x04text", b"\x0a\x04type\x12\x01\xff"] {
            let request = StartRequest::parse(stdin, &flags, "/events".into()).unwrap();
            assert_eq!((&*request.id, &*request.containerd.namespace), ("old", "moby"));
            assert_eq!(request.reply("unix:///a".into()), b"unix:///a");
        }
    }

    #[test]
    fn a_request_that_is_incomplete_or_cut_short_is_refused() {
        let nameless = BootstrapParams { namespace: String::new(), ..params() }.encode_to_vec();
        let whole = params().encode_to_vec();
        for (stdin, cause) in
            [(&nameless[..], "no namespace"), (&whole[..whole.len() - 1], "no container id")]
        {
            let error = without_flags(stdin).unwrap_err().to_string();
            assert!(error.contains(cause) && error.contains("ctr run"), "{error}");
        }
    }
}
