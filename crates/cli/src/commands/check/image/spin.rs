//! Shows what each component of a Spin application asks for, and checks that the application can
//! run.

use anyhow::{Context, Result, ensure};
use wasmlsm_engine::Problem;
use wasmlsm_policy::{Policy, printable};
use wasmlsm_spin::http::Routes;
use wasmlsm_spin::{ComponentRequirements, Requirements};

use crate::commands::check::module;
use crate::support::image_archive::{Archive, Image};
use crate::support::output;

pub fn open(archive: &Archive, image: &Image) -> Result<wasmlsm_spin::Image> {
    wasmlsm_spin::Image::open(image.spin_layers.clone(), &image.config, archive)
}

/// Makes the checks of Create that need no task, and returns the policy that the application asks
/// for with the defaults of its variables.
pub fn check(archive: &Archive, image: &wasmlsm_spin::Image) -> Result<Policy> {
    let application = image.load_with_defaults()?;
    Routes::new(&application)?;
    let files =
        tempfile::tempdir().context("cannot make a directory for the application's files")?;
    image.unpack_files(&application, files.path(), archive)?;
    application.compile_each(1, |component| {
        let problems = module::problems(&image.read_wasm(&component.digest, archive)?)?;
        ensure!(problems.is_empty(), printable(&Problem::summary(&problems)));
        Ok(())
    })?;
    Ok(application.requested_policy())
}

/// Prints `requirements` as comments.
pub fn print(title: &str, Requirements { name, variables, components }: &Requirements) {
    outln!("# {title} is the Spin application {}.", printable(name));
    for variable in variables {
        let need = if variable.required { "required" } else { "optional" };
        let secret = if variable.secret { ", secret" } else { "" };
        let (name, environment) = (printable(&variable.name), printable(&variable.environment));
        outln!("# variable {name} ({need}{secret}): {environment}");
    }
    components.iter().for_each(print_component);
}

fn print_component(component: &ComponentRequirements) {
    outln!("# component {} ({})", component.id, output::format_count(component.files, "file"));
    for (key, items) in [
        ("routes", &component.routes),
        ("allowed_outbound_hosts", &component.allowed_outbound_hosts),
        ("key_value_stores", &component.key_value_stores),
        ("variables", &component.variables),
    ] {
        let list = if items.is_empty() { "none".into() } else { items.join(", ") };
        outln!("#   {key}: {}", printable(&list));
    }
}
