//! The configuration values of one component, and the stores that it may open.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use anyhow::Result;

use crate::stores::{Stores, undefined_store};
use crate::warnings::RecentWarnings;

const CONFIG_PREFIX: &str = "WASI_CONFIG_";
const SPIN_PREFIX: &str = "SPIN_VARIABLE_";

/// What all instances of one component get from `wasi:config`, `wasi:keyvalue` and their
/// counterparts in Spin. The default has no values and may open no store.
#[derive(Default)]
pub struct Services {
    /// The component's id, if it belongs to a Spin application.
    pub(crate) id: Option<String>,
    pub(crate) values: BTreeMap<String, String>,
    /// The label and the number of each store that the component may open. A guest's handle to a
    /// store is an index into this list, so no handle can name any other store.
    pub(crate) allowed: Vec<(String, usize)>,
    pub(crate) stores: Arc<Stores>,
    pub(crate) recent_warnings: RecentWarnings,
}

impl Services {
    /// The services of the component `id` of a Spin application, which may open only the stores
    /// with `labels`. Fails if one of those does not exist.
    pub fn for_component(
        id: &str,
        variables: BTreeMap<String, String>,
        labels: &[String],
        stores: &Arc<Stores>,
    ) -> Result<Self> {
        let find = |label: &String| {
            let number = stores.labels().position(|known| known == label);
            Ok((label.clone(), number.ok_or_else(|| undefined_store(id, label))?))
        };
        let allowed = labels.iter().map(find).collect::<Result<_>>()?;
        let (stores, recent_warnings) = (stores.clone(), RecentWarnings::default());
        Ok(Self { id: Some(id.into()), values: variables, allowed, stores, recent_warnings })
    }

    /// The services of a component without a manifest, which may open every store. Its values are
    /// the variables `WASI_CONFIG_key` and `SPIN_VARIABLE_KEY` in `environment`.
    pub fn from_environment(environment: &[String], stores: &Arc<Stores>) -> Self {
        let with_prefix = |prefix| {
            environment.iter().filter_map(move |pair| pair.strip_prefix(prefix)?.split_once('='))
        };
        let of_spin = with_prefix(SPIN_PREFIX).map(|(key, value)| (key.to_lowercase(), value));
        let of_wasi = with_prefix(CONFIG_PREFIX).map(|(key, value)| (key.into(), value));
        let values = of_spin.chain(of_wasi).map(|(key, value)| (key, value.into())).collect();
        let allowed = stores.labels().map(String::from).zip(0..).collect();
        let (stores, recent_warnings) = (stores.clone(), RecentWarnings::default());
        Self { id: None, values, allowed, stores, recent_warnings }
    }
}

/// The values are left out, because they may be secrets.
impl fmt::Debug for Services {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Services");
        fields.field("id", &self.id).field("allowed", &self.allowed).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_prefixed_variables_become_values_and_wasi_config_wins() {
        let environment = [
            "WASI_CONFIG_a=1=2",
            "SPIN_VARIABLE_A=3",
            "SPIN_VARIABLE_B_C=",
            "WASI_CONFIG_D.e=4",
            "F=5",
        ];
        let services = Services::from_environment(&environment.map(String::from), &Arc::default());
        let expected = [("D.e", "4"), ("a", "1=2"), ("b_c", "")];
        assert_eq!(services.values, expected.map(|(key, value)| (key.into(), value.into())).into());
    }

    #[test]
    fn a_component_cannot_list_a_store_that_is_not_defined() {
        let with = |label: &str| {
            Services::for_component("api", BTreeMap::new(), &[label.into()], &Arc::default())
        };
        assert!(with("default").is_ok());
        assert!(with("cache").unwrap_err().to_string().contains("[key_value_store.\"cache\"]"));
    }
}
