//! From what a user calls a task to the runs that are meant.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use wasmlsm_audit::Identity;
use wasmlsm_policy::printable;

#[derive(clap::Args)]
pub struct Scope {
    /// Only tasks of this Kubernetes or containerd namespace
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl Scope {
    /// Those of `all` that `name` stands for: a task's id, a container's name, `POD`,
    /// `POD/CONTAINER`, or else the start of one id.
    pub fn pick<T>(&self, name: &str, mut all: Vec<(Identity, T)>) -> Result<Vec<(Identity, T)>> {
        all.retain(|(own, _)| self.includes(own));
        let in_pod = |own: &Identity| {
            own.pod
                .as_ref()
                .is_some_and(|pod| name == pod || name == format!("{pod}/{}", own.container))
        };
        let by_start = |own: &Identity| !name.is_empty() && own.task.starts_with(name);
        let tests: [&dyn Fn(&Identity) -> bool; 4] = [
            &|own| own.task == name,
            &|own| own.pod.is_none() && own.container == name,
            &in_pod,
            &by_start,
        ];
        // A short id that a user chose is no abbreviation of another.
        let is_generated = |own: &Identity| own.task.len() == 64;
        let Some(at) = (0..tests.len()).find(|at| {
            all.iter().any(|(own, _)| tests[*at](own) && (*at < 3 || is_generated(own)))
        }) else {
            return Ok(Vec::new());
        };
        all.retain(|(own, _)| tests[at](own));
        let distinct = |part: fn(&Identity) -> &str| {
            Vec::from_iter(all.iter().map(|(own, _)| printable(part(own))).collect::<BTreeSet<_>>())
        };
        let (namespaces, tasks, name) =
            (distinct(|own| &own.namespace), distinct(|own| &own.task), printable(name));
        ensure!(
            namespaces.len() == 1,
            "`{name}` is in several namespaces; pick one with `--namespace`: {}",
            namespaces.join(", ")
        );
        ensure!(
            at < 3 || tasks.len() == 1,
            "{} ids start with `{name}`; give more of it",
            tasks.len()
        );
        Ok(all)
    }

    pub fn includes(&self, identity: &Identity) -> bool {
        self.namespace.as_ref().is_none_or(|wanted| *wanted == identity.namespace)
    }
}

/// What a report calls a task.
pub fn title(identity: &Identity) -> String {
    let Identity { pod, container, .. } = identity;
    let short =
        if container.len() == 64 { container.get(..12).unwrap_or(container) } else { container };
    printable(&pod.as_ref().map_or(short.into(), |pod| format!("{pod}/{short}")))
}
