//! Asking a target's containerd whether it has the runtime.

use std::collections::HashMap;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use containerd_client::tonic::client::Grpc;
use containerd_client::tonic::codec::ProstCodec;
use containerd_client::tonic::{Code, Request, Status};
use serde_json::Value;

use super::root::Root;
use super::target::{Layout, Outcome};
use super::{HANDLER, RUNTIME, stanza};

/// k0s starts its containerd only after it has reached the control plane.
const START_TIMEOUT: Duration = Duration::from_secs(180);
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// The CRI's message of this name.
#[derive(prost::Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

/// The one field that we read of the CRI's message of this name.
#[derive(prost::Message)]
struct StatusResponse {
    #[prost(map = "string, string", tag = "2")]
    info: HashMap<String, String>,
}

/// Has the target's containerd program load the configuration, which disturbs no running daemon.
pub fn configuration(root: &Root, layout: &Layout, outcome: &Outcome) -> Result<()> {
    let unverified = |why: &str| {
        anstream::eprintln!(
            "warning: containerd was not asked whether it will have the runtime, because {why}; `--restart` asks the running one"
        );
        Ok(())
    };
    let program = match (outcome, &layout.program) {
        (Outcome::WithoutCri, _) => return Ok(()),
        (Outcome::Unknown, _) => return unverified("its configuration has yet to be generated"),
        (_, None) => return unverified("its program was not found"),
        (_, Some(program)) => program,
    };
    let dump = |config: &Path| {
        root.run(program, &["--config", &config.to_string_lossy(), "config", "dump"])
            .context("containerd cannot load the configuration")
    };
    let dumped = match outcome {
        Outcome::Generated { path, text } => {
            // Relative imports are looked for beside the file.
            let directory = root.at(path.with_file_name(""));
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
        !stanza::disables_cri(&loaded),
        "containerd has its CRI disabled; see `disabled_plugins`"
    );
    ensure!(
        stanza::has_runtime(&loaded, stanza::version_of(&loaded)),
        "{} loads {} without the runtime `{HANDLER}`, so another file overrides it or the files mix versions; \
         give them all one `version`, and keep the CRI's settings in one",
        program.display(),
        layout.config.display()
    );
    outln!("{} loads the configuration with the runtime `{HANDLER}`.", program.display());
    Ok(())
}

/// Whether the containerd that runs now has the runtime.
pub fn is_running_with_runtime(root: &Root, layout: &Layout) -> bool {
    has_runtime(&root.at(&layout.socket)).unwrap_or(false)
}

/// Waits for a containerd that is starting, and asks its CRI for its runtimes.
pub fn restarted(root: &Root, layout: &Layout) -> Result<()> {
    let (socket, deadline) = (root.at(&layout.socket), Instant::now() + START_TIMEOUT);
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

fn has_runtime(socket: &Path) -> Result<bool, Box<Status>> {
    let unavailable = |error: &dyn std::fmt::Display| Status::unavailable(error.to_string());
    let ask = async {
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
    let answer = executor
        .map_err(|error| unavailable(&error))?
        .block_on(async { tokio::time::timeout(CALL_TIMEOUT, ask).await });
    let info = answer.map_err(|error| unavailable(&error))??.into_inner().info;
    let config: Value = serde_json::from_str(info.get("config").map_or("null", String::as_str))
        .map_err(|error| unavailable(&error))?;
    Ok(config["containerd"]["runtimes"][HANDLER]["runtimeType"] == RUNTIME)
}
