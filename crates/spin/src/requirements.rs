//! Describes what an application asks for, without the environment of any task.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use crate::application::Application;
use crate::image::Image;
use crate::locked::{LockedComponent, Variable};
use crate::variables::{self, Variables};

/// What an application asks for, as its manifest has it.
#[derive(Debug, Serialize)]
pub struct Requirements {
    /// The name of the application.
    pub name: String,
    /// The application's variables.
    pub variables: Vec<VariableRequirements>,
    /// The application's components.
    pub components: Vec<ComponentRequirements>,
}

/// One of an application's variables. Its default is left out, because it may be a secret.
#[derive(Debug, Serialize)]
pub struct VariableRequirements {
    /// The variable's name.
    pub name: String,
    /// The environment variable that sets it.
    pub environment: String,
    /// Whether it has no default.
    pub required: bool,
    /// Whether the manifest marks it as secret.
    pub secret: bool,
}

/// What one component asks for.
#[derive(Debug, Serialize)]
pub struct ComponentRequirements {
    /// The component's id.
    pub id: String,
    /// The routes that lead to it from outside.
    pub routes: Vec<String>,
    /// Its `allowed_outbound_hosts`, with their templates.
    pub allowed_outbound_hosts: Vec<String>,
    /// The labels of its key-value stores.
    pub key_value_stores: Vec<String>,
    /// The names of its variables.
    pub variables: Vec<String>,
    /// How many files it has.
    pub files: usize,
}

impl Image {
    /// Describes what the application asks for.
    pub fn requirements(&self) -> Requirements {
        let variable = |(name, variable): (&String, &Variable)| VariableRequirements {
            name: name.clone(),
            environment: variables::environment_name(name),
            required: variable.default.is_none(),
            secret: variable.secret,
        };
        let component = |component: &LockedComponent| ComponentRequirements {
            id: component.id.clone(),
            routes: (self.locked.triggers.iter())
                .filter(|trigger| trigger.component() == Some(&component.id))
                .filter_map(|trigger| trigger.trigger_config["route"].as_str().map(String::from))
                .collect(),
            allowed_outbound_hosts: component.metadata.allowed_outbound_hosts.clone(),
            key_value_stores: component.metadata.key_value_stores.clone(),
            variables: component.config.keys().cloned().collect(),
            files: component.files.len(),
        };
        Requirements {
            name: self.locked.metadata.name.clone(),
            variables: self.locked.variables.iter().map(variable).collect(),
            components: self.locked.components.iter().map(component).collect(),
        }
    }

    /// Loads the application as far as the defaults of its variables allow. Whatever depends on a
    /// required or a secret variable is left out.
    pub fn load_with_defaults(&self) -> Result<Application> {
        let public = |(name, variable): (&String, &Variable)| {
            let default = variable.default.clone().filter(|_| !variable.secret);
            (name.clone(), Variable { default, secret: variable.secret })
        };
        let declared = self.locked.variables.iter().map(public).collect();
        let variables = Variables::new(&declared, &BTreeMap::new())?;
        Application::new(&self.locked, &variables, &BTreeMap::new(), Path::new("/"))
    }
}
