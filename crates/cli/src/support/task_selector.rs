//! Resolves the task name that a user gives on the command line to the runs that match it.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use wasmlsm_audit::Identity;
use wasmlsm_policy::printable;

/// The length of the ids that Docker, nerdctl and the CRI generate.
const GENERATED_ID_LENGTH: usize = 64;

/// The `--namespace` flag, which limits the tasks that a name can match.
#[derive(clap::Args)]
pub struct TaskSelector {
    /// Match only tasks in this Kubernetes or containerd namespace
    #[arg(long, short, value_name = "NAME")]
    pub namespace: Option<String>,
}

impl TaskSelector {
    /// Returns the candidates that `name` matches. The name is tried as a task id, as a container
    /// name, as `POD` or `POD/CONTAINER`, and finally as a prefix of a task id. The first form that
    /// matches a candidate is used.
    pub fn select<T>(
        &self,
        name: &str,
        mut candidates: Vec<(Identity, T)>,
    ) -> Result<Vec<(Identity, T)>> {
        candidates.retain(|(identity, _)| self.includes(identity));
        let by_id = |identity: &Identity| identity.task == name;
        let by_container =
            |identity: &Identity| identity.pod.is_none() && identity.container == name;
        let by_pod = |identity: &Identity| {
            identity
                .pod
                .as_ref()
                .is_some_and(|pod| name == pod || name == format!("{pod}/{}", identity.container))
        };
        let by_prefix = |identity: &Identity| !name.is_empty() && identity.task.starts_with(name);
        let exact_matchers: [&dyn Fn(&Identity) -> bool; 3] = [&by_id, &by_container, &by_pod];
        let exact_matcher = exact_matchers
            .into_iter()
            .find(|matches| candidates.iter().any(|(identity, _)| matches(identity)));
        // Only generated ids can be abbreviated. Otherwise `web` would match a task named `web2`.
        let is_abbreviation = candidates
            .iter()
            .any(|(identity, _)| by_prefix(identity) && identity.task.len() == GENERATED_ID_LENGTH);
        if exact_matcher.is_none() && !is_abbreviation {
            return Ok(Vec::new());
        }
        let matches = exact_matcher.unwrap_or(&by_prefix);
        candidates.retain(|(identity, _)| matches(identity));
        let distinct = |field: fn(&Identity) -> &str| {
            Vec::from_iter(
                candidates
                    .iter()
                    .map(|(identity, _)| printable(field(identity)))
                    .collect::<BTreeSet<_>>(),
            )
        };
        let (namespaces, tasks, name) = (
            distinct(|identity| &identity.namespace),
            distinct(|identity| &identity.task),
            printable(name),
        );
        ensure!(
            namespaces.len() == 1,
            "`{name}` is in several namespaces; pick one with `--namespace`: {}",
            namespaces.join(", ")
        );
        ensure!(
            exact_matcher.is_some() || tasks.len() == 1,
            "{} ids start with `{name}`; give a longer prefix",
            tasks.len()
        );
        Ok(candidates)
    }

    /// Returns whether the task is in the selected namespace, or no namespace was selected.
    pub fn includes(&self, identity: &Identity) -> bool {
        self.namespace.as_ref().is_none_or(|wanted| *wanted == identity.namespace)
    }
}

/// Returns the name under which a task is printed: `CONTAINER` or `POD/CONTAINER`. A generated id
/// is shortened to 12 characters.
pub fn display_name(identity: &Identity) -> String {
    let Identity { pod, container, .. } = identity;
    let short = if container.len() == GENERATED_ID_LENGTH {
        container.get(..12).unwrap_or(container)
    } else {
        container
    };
    printable(&pod.as_ref().map_or(short.into(), |pod| format!("{pod}/{short}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn task(id: &str, container: &str, pod: Option<&str>) -> Identity {
        Identity {
            namespace: "default".into(),
            pod: pod.map(Into::into),
            container: container.into(),
            task: id.into(),
        }
    }

    /// Returns the indexes of the `tasks` that `name` matches.
    fn select(namespace: Option<&str>, name: &str, tasks: &[Identity]) -> Result<Vec<usize>> {
        let selector = TaskSelector { namespace: namespace.map(Into::into) };
        let selected = selector.select(name, tasks.iter().cloned().zip(0..).collect())?;
        Ok(selected.into_iter().map(|(_, index)| index).collect())
    }

    #[test]
    fn a_task_id_takes_precedence_over_a_container_name_and_a_pod_name() {
        let tasks = [
            task("web", "a", None),
            task("b", "web", None),
            task("c", "app", Some("web")),
            task("d", "sidecar", Some("web")),
        ];
        assert_eq!(select(None, "web", &tasks).unwrap(), [0]);
        assert_eq!(select(None, "web", &tasks[1..]).unwrap(), [0]);
        assert_eq!(select(None, "web", &tasks[2..]).unwrap(), [0, 1]);
        assert_eq!(select(None, "web/sidecar", &tasks).unwrap(), [3]);
    }

    #[test]
    fn only_a_generated_id_can_be_abbreviated_and_only_unambiguously() {
        let generated = |prefix: &str| task(&format!("{prefix:0<64}"), "app", None);
        let tasks = [generated("ab"), generated("ac"), task("web2", "web2", None)];
        assert_eq!(select(None, "ac", &tasks).unwrap(), [1]);
        assert!(select(None, "web", &tasks).unwrap().is_empty());
        assert!(select(None, "", &tasks).unwrap().is_empty());
        assert!(select(None, "a", &tasks).unwrap_err().to_string().contains("2 ids start with"));
    }

    #[test]
    fn a_name_in_several_namespaces_needs_the_namespace_flag() {
        let web = task("web", "web", None);
        let tasks = [web.clone(), Identity { namespace: "other".into(), ..web }];
        assert!(select(None, "web", &tasks).unwrap_err().to_string().contains("--namespace"));
        assert_eq!(select(Some("other"), "web", &tasks).unwrap(), [1]);
    }
}
