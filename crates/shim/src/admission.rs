//! From a task's annotations and the node's configuration to its policy.

use std::path::Path;

use anyhow::{Context, Result};
use containerd_shim::protos::protobuf::well_known_types::any::Any;
use prost::Message;
use wasmlsm_confine::node::{self, PolicyFolder};
use wasmlsm_policy::node::Config;
use wasmlsm_policy::{Policy, Request};

use crate::bundle::Bundle;
use crate::image::Image;

/// What containerd sends a runtime that it does not know.
const OPTIONS_TYPE: &str = "runtimeoptions.v1.Options";

#[derive(Clone, PartialEq, Message)]
struct Options {
    #[prost(string, tag = "2")]
    config_path: String,
}

/// The configuration is read anew for each task.
pub fn admit(image: &Image, bundle: &Bundle, options: Option<&Any>) -> Result<(Config, Policy)> {
    let options = options.filter(|options| options.type_url.ends_with(OPTIONS_TYPE));
    let options = options
        .map(|options| Options::decode(&*options.value))
        .transpose()
        .context("cannot read the runtime's options")?;
    let path =
        options.as_ref().map(|options| Path::new(&options.config_path)).filter(|path| *path != "");
    let policies = PolicyFolder::default();
    let config = node::load(path, &policies).context("the node's configuration is broken")?;

    let request = Request::parse(bundle.annotations(), Some(bundle.process()?.cwd()), &policies)?;
    anyhow::ensure!(
        !request.is_pause() || bundle.pod() == Some(&bundle.id),
        "an annotation calls this task a pod's pause container, which it is not; remove that annotation"
    );
    // A container whose image is not known is not exempt.
    let digest = || {
        let digest = image.proven_digest();
        digest
            .inspect_err(|error| log::info!("task {}: it is not exempt: {error:#}", bundle.id))
            .ok()
    };
    let digest = config.has_exemptions().then(digest).flatten();
    let policy = config.admit(request, digest.as_deref())?;
    Ok((config, policy))
}
