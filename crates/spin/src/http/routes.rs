//! Chooses who answers each request: a component, a static response, or the server itself.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result, ensure};
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HOST, HeaderValue};
use hyper::http::request::Parts;
use hyper::http::uri::{Authority, Scheme};
use hyper::{Response, StatusCode, Uri};
use serde::Serialize;
use wasmlsm_engine::application::{Route, Router};

use super::headers::{RequestInfo, normalize_route};
use super::local_host::LocalHost;
use super::pattern::{Captures, Pattern};
use super::trigger::{Target, Trigger};
use crate::application::Application;
use crate::text::quoted;

/// The server answers every path with this prefix itself.
const WELL_KNOWN_PREFIX: &str = "/.well-known/spin/";
/// The host that a component sees in a request for `self`. Requests to it reach the application.
const SELF_HOST: &str = "self.alt";

/// The routing table of an application.
pub struct Routes {
    public: Vec<PublicRoute>,
    /// The ids of the components that have a trigger, in the application's order.
    components: Vec<String>,
    /// The body of `/.well-known/spin/info`.
    info: Bytes,
    warnings: Vec<String>,
}

struct PublicRoute {
    raw: String,
    pattern: Pattern,
    target: Target,
}

#[derive(Serialize)]
struct Info<'a> {
    name: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    version: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    oci_image_digest: Option<&'a str>,
}

impl Routes {
    /// Fails if one of the triggers of `application` cannot be served.
    pub fn new(application: &Application) -> Result<Self> {
        ensure!(
            application.base == "/",
            "it sets the HTTP trigger's `base`, which Spin no longer supports; remove that, and put it before each `route`"
        );
        let info = serde_json::to_vec_pretty(&Info {
            name: &application.name,
            version: application.version.as_deref(),
            oci_image_digest: application.digest.as_deref(),
        })?;
        let (public, components, warnings) = Default::default();
        let mut routes = Self { public, components, info: info.into(), warnings };
        let mut positions = HashMap::new();
        for trigger in &application.triggers {
            Trigger::parse(&trigger.config)
                .and_then(|parsed| routes.add(parsed, &mut positions))
                .with_context(|| format!("the trigger {}", quoted(&trigger.id)))?;
        }
        let ids = application.components.iter().map(|component| component.id.clone());
        routes.components = ids.filter(|id| routes.components.contains(id)).collect();
        Ok(routes)
    }

    /// `positions` has the index in `self.public` of each route so far.
    fn add(
        &mut self,
        Trigger { route, target }: Trigger,
        positions: &mut HashMap<String, usize>,
    ) -> Result<()> {
        if let Target::Component(id) = &target {
            self.components.push(id.clone());
        }
        let Some(raw) = route else { return Ok(()) };
        ensure!(!raw.contains(char::is_control), "its route has a control character; remove that");
        let (normalized, shown) = (normalize_route(&raw), quoted(&raw));
        let pattern = Pattern::parse(&normalized).with_context(|| format!("its route {shown}"))?;
        if normalized.starts_with(WELL_KNOWN_PREFIX) {
            self.warnings.push(format!(
                "the route {shown} gets no requests, because the server answers those under {WELL_KNOWN_PREFIX}"
            ));
        }
        let position = *positions.entry(raw.clone()).or_insert(self.public.len());
        let route = PublicRoute { raw, pattern, target };
        match self.public.get_mut(position) {
            Some(earlier) => {
                *earlier = route;
                self.warnings.push(format!(
                    "several triggers have the route {shown}, and only the last gets its requests"
                ));
            }
            None => self.public.push(route),
        }
        Ok(())
    }

    /// Whether the component `id` has a trigger. The server must run exactly those that do, in the
    /// application's order. No request can reach the others.
    pub fn serves(&self, id: &str) -> bool {
        self.components.iter().any(|served| served == id)
    }

    /// One line for each trigger that no request can reach.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// Of the routes that match equally well, the first wins.
    fn best_match<'a>(&'a self, path: &'a str) -> Option<(&'a PublicRoute, Captures<'a>)> {
        (self.public.iter()).filter_map(|route| Some((route, route.pattern.matches(path)?))).reduce(
            |best, next| {
                if next.0.pattern.is_more_specific_than(&best.0.pattern) { next } else { best }
            },
        )
    }

    /// Routes by the path. Without an `authority`, no component gets the request.
    fn route_path(
        &self,
        request: &mut Parts,
        authority: Option<Authority>,
        client: SocketAddr,
    ) -> Route {
        let uri = request.uri.clone();
        match uri.path().strip_prefix(WELL_KNOWN_PREFIX) {
            Some("health") => return Route::HealthCheck(Response::new("OK".into())),
            Some("info") => {
                let mut response = Response::new(self.info.clone());
                response
                    .headers_mut()
                    .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                return Route::Response(response);
            }
            Some(_) => return status(StatusCode::NOT_FOUND),
            None => {}
        }
        match (self.best_match(uri.path()), authority) {
            (None, _) => status(StatusCode::NOT_FOUND),
            (_, None) => status(StatusCode::BAD_REQUEST),
            (Some((route, captures)), Some(authority)) => match &route.target {
                Target::Static(response) => Route::Response(response.clone()),
                Target::Component(id) => {
                    let full_url = &full_url(authority.as_str(), &uri);
                    let info = RequestInfo { full_url, raw_route: &route.raw, captures, client };
                    self.to_component(id, request, authority, info)
                }
            },
        }
    }

    /// Prepares `request` for the component `id`.
    fn to_component(
        &self,
        id: &str,
        request: &mut Parts,
        authority: Authority,
        info: RequestInfo<'_>,
    ) -> Route {
        let Some(index) = self.components.iter().position(|served| served == id) else {
            return status(StatusCode::NOT_FOUND);
        };
        let mut parts = request.uri.clone().into_parts();
        (parts.scheme, parts.authority) = (Some(Scheme::HTTP), Some(authority));
        match (Uri::from_parts(parts), info.write_to(&mut request.headers)) {
            (Ok(uri), Ok(())) => {
                request.uri = uri;
                Route::Component(index)
            }
            _ => status(StatusCode::BAD_REQUEST),
        }
    }
}

impl Router for Routes {
    fn route(&self, request: &mut Parts, client: SocketAddr) -> Route {
        // A component may trust a request whose host says that it comes from another component.
        let authority = authority_of(request).filter(|authority| !self.is_local(authority.host()));
        self.route_path(request, authority, client)
    }

    fn is_local(&self, host: &str) -> bool {
        LocalHost::parse(host).is_some()
    }

    fn route_call(&self, request: &mut Parts) -> Route {
        request.headers.remove(HOST);
        let uri = request.uri.clone();
        let (Some(authority), Some(LocalHost::Component(id))) =
            (uri.authority(), uri.host().and_then(LocalHost::parse))
        else {
            let authority = Some(Authority::from_static(SELF_HOST));
            return self.route_path(request, authority, (Ipv4Addr::LOCALHOST, 0).into());
        };
        // These are the values that Spin gives a chained request.
        let info = RequestInfo {
            full_url: &full_url("localhost", &uri),
            raw_route: "/...",
            captures: Captures { parameters: Vec::new(), path_info: uri.path().into() },
            client: (Ipv4Addr::UNSPECIFIED, 0).into(),
        };
        self.to_component(&id, request, authority.clone(), info)
    }
}

/// The host and port that a client has asked for, unless its URI and `Host` headers disagree.
fn authority_of(request: &Parts) -> Option<Authority> {
    let in_headers = request.headers.get_all(HOST).iter();
    let in_headers = in_headers.map(|host| Authority::try_from(host.as_bytes()).ok());
    let mut stated = request.uri.authority().cloned().map(Some).into_iter().chain(in_headers);
    let first = stated.next()??;
    // `user@host` would let a client choose how the URL starts.
    let is_valid =
        !first.as_str().contains('@') && stated.all(|other| other.as_ref() == Some(&first));
    is_valid.then_some(first)
}

fn full_url(host: &str, uri: &Uri) -> String {
    let query = uri.query().map_or(String::new(), |query| format!("?{query}"));
    format!("http://{host}{}{query}", uri.path())
}

fn status(code: StatusCode) -> Route {
    let mut response = Response::default();
    *response.status_mut() = code;
    Route::Response(response)
}
