//! Verifies that a target's containerd has the runtime, both in the configuration that it would
//! load and in the running daemon.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use containerd_client::tonic::client::Grpc;
use containerd_client::tonic::codec::ProstCodec;
use containerd_client::tonic::{Code, Request, Status};
use serde_json::Value;

use super::config_block;
use super::layout::{ExpectedConfig, Layout};
use super::root::Root;
use crate::support::runtime_names::{HANDLER, RUNTIME};

/// How long to wait for containerd after a restart. It is long because k0s starts its containerd
/// only after it has reached the control plane.
const START_TIMEOUT: Duration = Duration::from_secs(180);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The CRI's `StatusRequest` message.
#[derive(prost::Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

/// The CRI's `StatusResponse` message, reduced to the one field that is used here.
#[derive(prost::Message)]
struct StatusResponse {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

/// Checks that `containerd config dump` shows the runtime. This does not affect a running daemon.
pub fn check_config(root: &Root, layout: &Layout, expected_config: &ExpectedConfig) -> Result<()> {
    let warn_unverified = |reason: &str| {
        anstream::eprintln!(
            "warning: containerd was not asked whether it will have the runtime, because {reason}; `--restart` asks the running one"
        );
        Ok(())
    };
    let program = match (expected_config, &layout.program) {
        (ExpectedConfig::WithoutCri, _) => return Ok(()),
        (ExpectedConfig::Unknown, _) => {
            return warn_unverified("its configuration has yet to be generated");
        }
        (_, None) => return warn_unverified("its program was not found"),
        (_, Some(program)) => program,
    };
    let dump = |config: &Path| {
        root.run(program, &["--config", &config.to_string_lossy(), "config", "dump"])
            .context("containerd cannot load the configuration")
    };
    let dumped = match expected_config {
        ExpectedConfig::Generated { path, text } => {
            // The preview goes into the real file's directory, where containerd resolves relative
            // imports.
            let directory = root.resolve(path.with_file_name(""));
            let mut preview = tempfile::NamedTempFile::new_in(&directory)
                .with_context(|| format!("cannot write in {}", directory.display()))?;
            preview.write_all(text.as_bytes())?;
            dump(&path.with_file_name(preview.path().file_name().unwrap_or_default()))?
        }
        _ => dump(&layout.config)?,
    };
    let loaded =
        dumped.parse().context("containerd has printed its configuration as invalid TOML")?;
    ensure!(
        !config_block::disables_cri(&loaded),
        "containerd has its CRI disabled; see `disabled_plugins`"
    );
    ensure!(
        config_block::has_runtime(&loaded, config_block::version_of(&loaded)),
        "{} loads {} without the runtime `{HANDLER}`, so another file overrides it or the files mix versions; \
         give them all one `version`, and keep the CRI's settings in one",
        program.display(),
        layout.config.display()
    );
    outln!("{} loads the configuration with the runtime `{HANDLER}`.", program.display());
    Ok(())
}

/// Returns whether the running containerd has the runtime.
pub fn is_running_with_runtime(root: &Root, layout: &Layout) -> bool {
    has_runtime(&root.resolve(&layout.socket)).unwrap_or(false)
}

/// Waits for containerd to start, and checks that its CRI lists the runtime.
pub fn check_after_restart(root: &Root, layout: &Layout) -> Result<()> {
    let (socket, deadline) = (root.resolve(&layout.socket), Instant::now() + START_TIMEOUT);
    let containerd = format!("the containerd at {}", layout.socket.display());
    loop {
        match has_runtime(&socket) {
            Ok(true) => break,
            Ok(false) => bail!(
                "{containerd} has restarted without the runtime `{HANDLER}`; see whether it is started with {}",
                layout.config.display()
            ),
            Err(status) if status.code() == Code::Unimplemented => {
                bail!("{containerd} has restarted without its CRI; its log says why");
            }
            Err(status) if Instant::now() > deadline => {
                bail!("{containerd} does not answer ({}); its log says why", status.message());
            }
            Err(_) => std::thread::sleep(RETRY_INTERVAL),
        }
    }
    outln!("Restarted {}, which now has the runtime `{HANDLER}`.", layout.target.name());
    Ok(())
}

/// Calls the CRI's `Status` method on `socket`, and looks for the runtime in the reported config.
fn has_runtime(socket: &Path) -> Result<bool, Box<Status>> {
    let unavailable = |error: &dyn std::fmt::Display| Status::unavailable(error.to_string());
    let request = async {
        let channel =
            containerd_client::connect(socket).await.map_err(|error| unavailable(&error))?;
        let mut client = Grpc::new(channel);
        client.ready().await.map_err(|error| unavailable(&error))?;
        let method =
            "/runtime.v1.RuntimeService/Status".parse().map_err(|error| unavailable(&error))?;
        let codec = ProstCodec::<StatusRequest, StatusResponse>::default();
        client.unary(Request::new(StatusRequest { verbose: true }), method, codec).await
    };
    let executor = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let response = executor
        .map_err(|error| unavailable(&error))?
        .block_on(async { tokio::time::timeout(CALL_TIMEOUT, request).await });
    let info = response.map_err(|error| unavailable(&error))??.into_inner().info;
    let config: Value = serde_json::from_str(info.get("config").map_or("null", String::as_str))
        .map_err(|error| unavailable(&error))?;
    Ok(config["containerd"]["runtimes"][HANDLER]["runtimeType"] == RUNTIME)
}
