//! Sets the `spin-*` headers, which tell a component how its request was routed and who sent it.

use std::net::SocketAddr;

use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};

use super::pattern::Captures;

const NAMES: [&str; 7] = [
    "spin-full-url",
    "spin-path-info",
    "spin-matched-route",
    "spin-raw-component-route",
    "spin-component-route",
    "spin-base-path",
    "spin-client-addr",
];
const PARAMETER_PREFIX: &str = "spin-path-match-";

/// The facts about one request that the headers state.
pub(super) struct RequestInfo<'a> {
    pub full_url: &'a str,
    /// The route as the manifest has it.
    pub raw_route: &'a str,
    pub captures: Captures<'a>,
    pub client: SocketAddr,
}

/// `raw_route` with a slash at its start, and without the one at its end.
pub(super) fn normalize_route(raw_route: &str) -> String {
    let route = format!("/{}", raw_route.strip_prefix('/').unwrap_or(raw_route));
    route.strip_suffix('/').unwrap_or(&route).into()
}

/// Whether only the server may set the header `name`. Some frameworks read an underscore in a name
/// as a hyphen.
fn is_reserved(name: &HeaderName) -> bool {
    name.as_str().starts_with("spin") && {
        let name = name.as_str().replace('_', "-");
        NAMES.contains(&&*name) || name.starts_with(PARAMETER_PREFIX)
    }
}

impl RequestInfo<'_> {
    /// Replaces the reserved headers among `headers`, so that their sender cannot forge them.
    pub fn write_to(self, headers: &mut HeaderMap) -> Result<(), hyper::http::Error> {
        for name in Vec::from_iter(headers.keys().filter(|name| is_reserved(name)).cloned()) {
            headers.remove(name);
        }
        let Self { full_url, raw_route, captures, client } = self;
        let values = [
            full_url,
            &captures.path_info,
            &normalize_route(raw_route),
            raw_route,
            raw_route.strip_suffix("/...").unwrap_or(raw_route),
            "/",
            &SocketAddr::new(client.ip().to_canonical(), client.port()).to_string(),
        ];
        for (name, value) in NAMES.into_iter().zip(values) {
            headers.try_insert(name, HeaderValue::try_from(value)?)?;
        }
        for (parameter, value) in captures.parameters {
            // Spin also leaves out a parameter whose name no header can have.
            let name = format!("{PARAMETER_PREFIX}{}", parameter.replace('_', "-"));
            if let Ok(name) = HeaderName::try_from(name) {
                headers.try_insert(name, HeaderValue::try_from(value)?)?;
            }
        }
        Ok(())
    }
}
