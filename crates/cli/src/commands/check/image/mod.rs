//! Shows the policy that each image in an archive asks for, and checks it against the node.

mod layers;
mod spin;

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use wasmlsm_policy::document::{self, Style};
use wasmlsm_policy::image::{self, POLICY_PATH};
use wasmlsm_policy::{Diagnostics, PREFIX, Policy, printable};

use crate::support::image_archive::{Archive, Image};
use crate::support::node_settings::NodeSettings;
use crate::support::{errors, output};

/// Prints the result for each image at `path`, and returns whether the node would accept them all.
pub fn check(path: &Path, node: &NodeSettings, json: bool) -> Result<bool> {
    let cannot_read = || format!("cannot read {} as an image archive", path.display());
    let archive = Archive::open(path).with_context(cannot_read)?;
    let (mut reports, mut all_valid) = (Vec::new(), true);
    for image in archive.images().with_context(cannot_read)? {
        let text = |key: &str| image.config[key].as_str().unwrap_or("unknown");
        let name = image.name.as_deref().unwrap_or("an image without a name");
        let platform = format!("{}/{}", text("os"), text("architecture"));
        let title = printable(&format!("{name} ({platform})"));
        let spin_image = image.is_spin().then(|| spin::open(&archive, &image)).transpose();
        let requirements = spin_image.iter().flatten().next().map(|image| image.requirements());
        let requested = spin_image.and_then(|spin_image| {
            let mut policy = read_policy(&archive, &image, &title)?;
            if let Some(spin_image) = spin_image {
                policy.get_or_insert_default().add(spin::check(&archive, &spin_image)?);
            }
            Ok(policy)
        });
        let (policy, error) = match requested {
            Ok(Some(policy)) => {
                let refusal = check_on_node(&policy, node).err();
                (Some(policy), refusal)
            }
            other => (None, other.err()),
        };
        all_valid &= error.is_none();
        if json {
            let mut report = json!({
                "name": image.name,
                "platform": platform,
                "policy": policy.as_ref().map(output::policy_to_json).transpose()?,
                "errors": error.as_ref().map_or(json!([]), errors_to_json),
            });
            if let Some(requirements) = requirements {
                report["spin"] = json!(requirements);
            }
            reports.push(report);
        } else {
            requirements.inspect(|requirements| spin::print(&title, requirements));
            print(&title, policy.as_ref(), error);
        }
    }
    if json {
        output::print_json(&json!({ "ok": all_valid, "images": reports }));
    }
    Ok(all_valid)
}

fn read_policy(archive: &Archive, image: &Image, title: &str) -> Result<Option<Policy>> {
    let content = layers::policy_file(archive, image)
        .map_err(|error| anyhow::anyhow!("{}", printable(&format!("{error:#}"))))?;
    let cwd = image.config["config"]["WorkingDir"].as_str().filter(|cwd| cwd.starts_with('/'));
    let name = format!("{POLICY_PATH} of {title}");
    Ok(image::parse_policy(&name, &content, Some(cwd.unwrap_or("/").as_ref()))?)
}

/// Admits a task whose only annotation accepts `policy`.
fn check_on_node(policy: &Policy, node: &NodeSettings) -> Result<()> {
    let key = format!("{PREFIX}image-policy");
    let namespace = node.namespace.as_deref();
    let request = node.request([(&*key, "accept")], namespace, None, &[])?;
    node.admit(request.with_image_policy(policy.clone(), Path::new("/")), namespace, None)?;
    Ok(())
}

fn errors_to_json(error: &anyhow::Error) -> Value {
    match error.downcast_ref() {
        Some(Diagnostics(errors)) => json!(errors),
        None => json!([{ "message": format!("{error:#}") }]),
    }
}

/// Prints everything but the policy as comments, so that the output for one image is a document.
fn print(title: &str, policy: Option<&Policy>, error: Option<anyhow::Error>) {
    match (policy, &error) {
        (Some(policy), _) => {
            outln!("# {title} asks for this policy. It takes effect only where it is accepted,");
            outln!("# as with the annotation {PREFIX}image-policy=accept.");
            outln!("{}", document::write(policy, Style::Yaml).trim_end());
        }
        (None, None) => outln!("ok: {title} carries no policy, and so asks for nothing"),
        (None, Some(_)) => {}
    }
    if let Some(error) = error {
        errors::report(&error.context(title.to_owned()));
    }
}
