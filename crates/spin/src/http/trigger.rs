//! Parses the settings of one HTTP trigger, and refuses those that cannot be served.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use hyper::body::Bytes;
use hyper::header::{HeaderName, HeaderValue};
use hyper::{Response, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::text::{printable, quoted};

/// One `[[trigger.http]]`.
pub(super) struct Trigger {
    /// The route as the manifest has it, or `None` for a private endpoint.
    pub route: Option<String>,
    pub target: Target,
}

/// Who answers the requests of a trigger.
pub(super) enum Target {
    /// The component with this id.
    Component(String),
    Static(Response<Bytes>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    route: Value,
    component: Option<String>,
    static_response: Option<StaticResponse>,
    executor: Option<Executor>,
}

#[derive(Deserialize)]
struct Executor {
    r#type: String,
}

#[derive(Deserialize)]
struct StaticResponse {
    status_code: Option<u16>,
    #[serde(default)]
    headers: BTreeMap<String, String>,
    body: Option<String>,
}

impl Trigger {
    pub fn parse(config: &Value) -> Result<Self> {
        let config = Config::deserialize(config).or_else(|error| {
            bail!(
                "its settings are not valid ({}); correct them in spin.toml",
                printable(&error.to_string())
            )
        })?;
        if let Some(Executor { r#type }) = config.executor {
            ensure!(
                ["http", "spin"].contains(&&*r#type),
                "it uses the executor {}, which wasmlsm lacks; rebuild the component as a `wasi:http` handler, and remove `executor`",
                quoted(&r#type)
            );
        }
        let route = match config.route {
            Value::String(route) => Some(route),
            private if private == json!({ "private": true }) => None,
            _ => bail!("its route is not valid; write a path, or `{{ private = true }}`"),
        };
        let target = match (config.component, config.static_response) {
            (Some(id), None) => Target::Component(id),
            (None, Some(response)) => Target::Static(response.build()?),
            _ => bail!("it must have either a `component` or a `static_response`"),
        };
        Ok(Self { route, target })
    }
}

impl StaticResponse {
    fn build(self) -> Result<Response<Bytes>> {
        let mut response = Response::new(self.body.unwrap_or_default().into());
        *response.status_mut() = (StatusCode::from_u16(self.status_code.unwrap_or(200)).ok())
            .filter(|status| !status.is_informational())
            .context("its `status_code` cannot end a request; write a number from 200 to 999")?;
        for (name, value) in &self.headers {
            let header = HeaderName::try_from(name).ok().zip(HeaderValue::try_from(value).ok());
            let (name, value) = header.with_context(|| {
                format!(
                    "its header {} has a character that HTTP forbids; remove that",
                    quoted(name)
                )
            })?;
            response.headers_mut().append(name, value);
        }
        Ok(response)
    }
}
