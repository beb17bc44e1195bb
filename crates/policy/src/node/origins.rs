//! Collects the sources from which [`Config::admit`] takes a task's rules.

use super::Config;
use crate::Request;
use crate::origins::{Entry, Origins, Source};

const CONFIGURATION: &str = "the node's configuration";

impl Config {
    /// The sources of the policy that [`Self::admit`] makes of the same arguments. Annotations are
    /// kept as sources only for the containers of pods.
    pub fn origins(&self, request: &Request, digest: Option<&str>) -> Origins {
        let exempt = digest.and_then(|digest| self.exemptions.get(digest));
        let mut origins = request.origins(exempt.is_none());
        if let Some(image) =
            request.image_policy.as_ref().filter(|_| self.accepts_image_policy(request))
        {
            origins
                .requested
                .push(Source { origin: "the image's policy".into(), policy: image.policy.clone() });
        }
        let of_constraints = self.constraints.default_sources();
        origins.defaults = match exempt {
            Some((name, policy)) => vec![Source {
                origin: format!("the node's exemption {name}"),
                policy: policy.clone(),
            }],
            None if !of_constraints.is_empty() => of_constraints,
            None => vec![Source {
                origin: "the node's default policy".into(),
                policy: self.default_policy.clone(),
            }],
        };
        origins.ceilings.clone_from(&self.constraints.ceiling_origins);

        let settings = [
            (self.always_bpf, "bpf", "required", CONFIGURATION),
            (self.constraints.forbids_native, "native", "false", "a SandboxConstraint"),
            (!self.native, "native", "false", CONFIGURATION),
            (self.any_unix_socket, "unix-sockets", "any", CONFIGURATION),
        ];
        for (_, key, value, origin) in settings.into_iter().filter(|(applies, ..)| *applies) {
            origins.settings.push(Entry::new(key, value, origin));
        }
        origins
    }
}
