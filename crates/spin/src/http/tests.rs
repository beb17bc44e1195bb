//! The routes, headers and refusals of the HTTP trigger, without a server.

use hyper::Request;
use hyper::http::request::Parts;
use serde_json::{Value, json};
use wasmlsm_engine::application::{Route, Router};

use super::Routes;
use crate::{Application, Component, DEFAULT_LISTEN, HttpTrigger};

/// An application with these triggers, and the components `c0` to `c15`.
fn application(triggers: impl IntoIterator<Item = Value>) -> Application {
    let trigger = |config| HttpTrigger { id: "t".into(), config };
    let component = |index| Component { id: format!("c{index}"), ..Component::default() };
    Application {
        name: "shop".into(),
        version: None,
        digest: None,
        base: "/".into(),
        triggers: triggers.into_iter().map(trigger).collect(),
        components: (0..16).map(component).collect(),
        listen: DEFAULT_LISTEN,
        instance_memory: None,
    }
}

fn routes(routes: &[&str]) -> Routes {
    let trigger = |(index, route)| json!({ "route": route, "component": format!("c{index}") });
    Routes::new(&application(routes.iter().enumerate().map(trigger))).unwrap()
}

/// The index of the component that gets the request, or the status of the server's own response.
fn send(routes: &Routes, uri: &str, headers: &[(&str, &str)]) -> (Result<usize, u16>, Parts) {
    let request = headers
        .iter()
        .fold(Request::get(uri), |request, (name, value)| request.header(*name, *value));
    let (mut parts, ()) = request.body(()).unwrap().into_parts();
    let outcome = match routes.route(&mut parts, "[::ffff:192.0.2.1]:5".parse().unwrap()) {
        Route::Component(index) => Ok(index),
        Route::Response(response) | Route::HealthCheck(response) => Err(response.status().as_u16()),
    };
    (outcome, parts)
}

fn get(routes: &Routes, path: &str) -> (Result<usize, u16>, Parts) {
    send(routes, path, &[("host", "shop.example")])
}

#[test]
fn the_most_specific_route_wins_in_whatever_order_the_manifest_has_them() {
    let cases = [
        ("/...", "/other/x"),
        ("/", "/"),
        ("/a/...", "/a/x/y/z"),
        ("/a", "/a/"),
        ("/a/b/...", "/a/b/c"),
        ("/a/b", "//a/b"),
        ("/a/:x", "/a/bb"),
        ("/a/:x/c", "/a/z/c"),
        ("/a/:x.:y", "/a/z.tar.gz"),
        ("/a/:x.json", "/a/z.json"),
        ("/:x/b/c", "/ab/b/c"),
        ("robots.txt", "/robots.txt"),
        ("/.well-known/acme/*", "/.well-known/acme/token"),
    ];
    let mut listed = cases.map(|(route, _)| route);
    for _ in 0..2 {
        let table = routes(&listed);
        for (route, path) in cases {
            assert_eq!(get(&table, path).0.map(|index| listed[index]), Ok(route), "{path}");
        }
        listed.reverse();
    }
}

#[test]
fn a_route_matches_only_whole_segments_in_their_own_case() {
    let table = routes(&["/a/...", "/b", "/c/:id"]);
    for path in ["/", "/ab", "/A", "/b/x", "/b.x", "/%62", "/c", "/c/", "/c/1/2"] {
        assert_eq!(get(&table, path).0, Err(404), "{path}");
    }
}

#[test]
fn the_last_of_two_identical_routes_wins_and_the_first_of_two_equivalent_ones() {
    let table = routes(&["/a", "/a", "/b/:x", "/b/:y", "/.well-known/spin/x"]);
    let outcomes = ["/a", "/b/1", "/.well-known/spin/x"].map(|path| get(&table, path).0);
    assert_eq!(outcomes, [Ok(1), Ok(2), Err(404)]);
    let [duplicate, reserved] = table.warnings() else { panic!("{:?}", table.warnings()) };
    assert!(duplicate.contains("only the last") && reserved.contains("gets no requests"));
}

#[test]
fn the_headers_describe_the_route_and_keep_the_path_encoded() {
    let table = routes(&["/users/:User_ID/...", "/", "plain/"]);
    let header = |path, name: &str| get(&table, path).1.headers[name].to_str().unwrap().to_owned();
    for (path, name, value) in [
        ("/users/a%2Fb/c?d=e", "spin-full-url", "http://shop.example/users/a%2Fb/c?d=e"),
        ("/users/a%2Fb/c?d=e", "spin-path-match-user-id", "a%2Fb"),
        ("/users/1/c/d?e", "spin-path-info", "/c/d"),
        ("/users/1/c/", "spin-path-info", "/c/"),
        ("/users/1/", "spin-path-info", "/"),
        ("/users/1", "spin-path-info", ""),
        ("/users/1", "spin-matched-route", "/users/:User_ID/..."),
        ("/users/1", "spin-component-route", "/users/:User_ID"),
        ("/", "spin-matched-route", ""),
        ("/", "spin-raw-component-route", "/"),
        ("/", "spin-client-addr", "192.0.2.1:5"),
        ("/plain/", "spin-path-info", ""),
        ("/plain", "spin-matched-route", "/plain"),
        ("/plain", "spin-raw-component-route", "plain/"),
    ] {
        assert_eq!(header(path, name), value, "{path} {name}");
    }
}

#[test]
fn a_client_cannot_name_a_local_host_or_two_hosts() {
    let table = routes(&["/..."]);
    assert_eq!(send(&table, "http://a.example/", &[("host", "A.example")]).0, Ok(0));
    for (uri, hosts) in [
        ("/", &[][..]),
        ("/", &["c0.spin.internal"]),
        ("/", &["C0.Spin.Internal.:80"]),
        ("/", &["self.alt"]),
        ("/", &["c0.spin.internal@a.example"]),
        ("/", &["a.example/x"]),
        ("/", &["a.example", "c0.spin.internal"]),
        ("http://c0.spin.internal/", &[]),
        ("http://c0.spin.internal/", &["a.example"]),
    ] {
        let headers = Vec::from_iter(hosts.iter().map(|host| ("host", *host)));
        assert_eq!(send(&table, uri, &headers).0, Err(400), "{uri} {hosts:?}");
    }
}

#[test]
fn only_components_with_a_trigger_are_served_and_they_keep_their_order() {
    let triggers = [
        json!({ "route": "/", "component": "c9" }),
        json!({ "route": { "private": true }, "component": "c4" }),
    ];
    let table = Routes::new(&application(triggers)).unwrap();
    assert_eq!(["c0", "c4", "c9"].map(|id| table.serves(id)), [false, true, true]);
    assert_eq!(get(&table, "/").0, Ok(1));
}

#[test]
fn a_trigger_that_cannot_be_served_is_refused_with_the_cause() {
    let route = |route: Value| json!({ "route": route, "component": "c0" });
    let fixed = |response: Value| json!({ "route": "/", "static_response": response });
    for (config, cause) in [
        (route(json!("/a/*/b")), "must be the last"),
        (route(json!("/a/*rest")), "has no name"),
        (route(json!("/a/:")), "`:name`"),
        (route(json!("/a\r\nb: c")), "control character"),
        (route(json!({ "private": false })), "private = true"),
        (json!({ "component": "c0" }), "missing field `route`"),
        (json!({ "route": "/" }), "either a `component`"),
        (json!({ "route": "/", "component": "c0", "static_response": {} }), "either a `component`"),
        (json!({ "route": "/", "component": "c0", "executor": { "type": "wagi" } }), "wagi"),
        (fixed(json!({ "status_code": 101 })), "200 to 999"),
        (fixed(json!({ "headers": { "a": "b\r\nc: d" } })), "HTTP forbids"),
    ] {
        let error = format!("{:#}", Routes::new(&application([config])).err().unwrap());
        assert!(error.contains(cause), "{error}");
    }
    let with_base = Application { base: "/v1".into(), ..application([]) };
    assert!(Routes::new(&with_base).err().unwrap().to_string().contains("`base`"));
}
