//! The settings that size a Wasm guest and its HTTP server, and the bounds that a node sets on
//! them.

use std::net::SocketAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::Refusal;
use crate::quantity::{self, Quantity};
use crate::rule::{ParseError, SpannedText};

/// The size of a guest's stack without `wasm-stack`, in bytes. It is Wasmtime's default.
pub const DEFAULT_WASM_STACK: u64 = 512 << 10;

pub(crate) const TIMEOUT: Quantity = quantity::duration(1..=24 * 3_600_000, "30s");
pub(crate) const CONCURRENCY: Quantity = quantity::count("requests", 1..=10_000, "64");
pub(crate) const MEMORY: Quantity = quantity::size(64 << 10..=64 << 30, "256Mi");
pub(crate) const CONNECTIONS: Quantity = quantity::count("connections", 1..=1_000_000, "1024");
pub(crate) const STACK: Quantity = quantity::size(64 << 10..=1 << 30, "8Mi");
const MAX_HEALTH_PATH_BYTES: usize = 1024;

/// What a task asks of its HTTP server. `None` leaves the choice to the server, which must take its
/// defaults through the `*_or` methods, so that the node's bounds apply to them.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HttpLimits {
    /// `http-listen`: the address to listen on. `[::]` stands for every address of both IP
    /// families. It needs no allow rule, because admission checks it against the ceilings.
    pub listen: Option<SocketAddr>,
    /// `http-timeout`: how long one request may take.
    pub timeout: Option<Duration>,
    /// `http-concurrency`: the most requests in flight.
    pub concurrency: Option<NonZeroU32>,
    /// `http-memory`: the most memory of one instance, in bytes.
    pub memory: Option<u64>,
    /// `http-connections`: the most open connections.
    pub connections: Option<NonZeroU32>,
    /// `http-health`: a path that the server answers itself. It starts with `/` and has no query.
    pub health: Option<String>,
    /// The bounds of the node that has admitted the task.
    pub bounds: Bounds,
}

/// The `[limits]` table of a node's configuration: the most that a task may have of each setting.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bounds {
    timeout_millis: Option<u64>,
    concurrency: Option<u64>,
    memory: Option<u64>,
    connections: Option<u64>,
    stack: Option<u64>,
    pub(crate) forbids_health: bool,
}

impl HttpLimits {
    /// The requested timeout, or else `default` capped by the node's bound.
    pub fn timeout_or(&self, default: Duration) -> Duration {
        let bound = self.bounds.timeout_millis.map(Duration::from_millis);
        self.timeout.unwrap_or(capped(default, bound))
    }

    /// The requested concurrency, or else `default` capped by the node's bound.
    pub fn concurrency_or(&self, default: u32) -> u32 {
        count_or(self.concurrency, default, self.bounds.concurrency)
    }

    /// The requested memory of one instance, or else `default` capped by the node's bound.
    pub fn memory_or(&self, default: u64) -> u64 {
        self.memory.unwrap_or(capped(default, self.bounds.memory))
    }

    /// The requested number of connections, or else `default` capped by the node's bound.
    pub fn connections_or(&self, default: u32) -> u32 {
        count_or(self.connections, default, self.bounds.connections)
    }

    /// Sets the field for the annotation `name`.
    pub(crate) fn set(&mut self, name: &str, text: SpannedText<'_>) -> Result<(), ParseError> {
        let count = |quantity: Quantity| {
            quantity.parse(text).map(|count| count.try_into().ok().and_then(NonZeroU32::new))
        };
        match name {
            "http-listen" => self.listen = Some(parse_listen(text)?),
            "http-timeout" => self.timeout = Some(Duration::from_millis(TIMEOUT.parse(text)?)),
            "http-concurrency" => self.concurrency = count(CONCURRENCY)?,
            "http-memory" => self.memory = Some(MEMORY.parse(text)?),
            "http-connections" => self.connections = count(CONNECTIONS)?,
            "http-health" => self.health = Some(parse_health(text)?),
            _ => return Err(text.error(format!("`{name}` is not a limit"), "remove it")),
        }
        Ok(())
    }
}

impl Bounds {
    /// The keys of the `[limits]` table.
    pub(crate) const KEYS: [&str; 6] = [
        "http-timeout",
        "http-concurrency",
        "http-memory",
        "http-connections",
        "http-health",
        "wasm-stack",
    ];

    /// Sets the numeric bound for the key `name`.
    pub(crate) fn set(&mut self, name: &str, text: SpannedText<'_>) -> Result<(), ParseError> {
        let (bound, quantity) = match name {
            "http-timeout" => (&mut self.timeout_millis, TIMEOUT),
            "http-concurrency" => (&mut self.concurrency, CONCURRENCY),
            "http-memory" => (&mut self.memory, MEMORY),
            "http-connections" => (&mut self.connections, CONNECTIONS),
            _ => (&mut self.stack, STACK),
        };
        *bound = Some(quantity.parse(text)?);
        Ok(())
    }

    /// Refuses a task that asks for more than the bounds, and names each such setting. Otherwise
    /// makes the bounds cap the task's defaults.
    pub(crate) fn apply_to(
        self,
        http: &mut HttpLimits,
        stack: &mut Option<u64>,
    ) -> Result<(), Refusal> {
        let millis = |timeout: Duration| timeout.as_millis().try_into().unwrap_or(u64::MAX);
        let count = |count: NonZeroU32| count.get().into();
        let settings = [
            ("http-timeout", TIMEOUT, http.timeout.map(millis), self.timeout_millis),
            ("http-concurrency", CONCURRENCY, http.concurrency.map(count), self.concurrency),
            ("http-memory", MEMORY, http.memory, self.memory),
            ("http-connections", CONNECTIONS, http.connections.map(count), self.connections),
            ("wasm-stack", STACK, *stack, self.stack),
        ];
        let mut reasons = Vec::new();
        for (key, quantity, requested, bound) in settings {
            if let Some((requested, bound)) = requested.zip(bound)
                && requested > bound
            {
                let (requested, bound) = (quantity.format(requested), quantity.format(bound));
                reasons.push(format!(
                    "`{key}={requested}`: this node allows at most {bound}; lower it, or ask the \
                     node's operator to raise `limits.{key}`"
                ));
            }
        }
        if self.forbids_health && http.health.is_some() {
            reasons.push(
                "`http-health`: this node does not allow it (`limits.http-health = false`); remove \
                 it, and answer the path in the component"
                    .into(),
            );
        }
        if !reasons.is_empty() {
            return Err(Refusal::new(reasons.join(". ")));
        }
        http.bounds = self;
        *stack = stack.or(self.stack.filter(|bound| *bound < DEFAULT_WASM_STACK));
        Ok(())
    }
}

fn capped<T: Ord + Copy>(default: T, bound: Option<T>) -> T {
    bound.map_or(default, |bound| default.min(bound))
}

fn count_or(requested: Option<NonZeroU32>, default: u32, bound: Option<u64>) -> u32 {
    let bound = bound.and_then(|bound| bound.try_into().ok());
    requested.map_or(capped(default, bound), NonZeroU32::get)
}

/// Parses `ADDRESS:PORT`. As in other servers' settings, `*` or nothing stands for every address.
fn parse_listen(text: SpannedText<'_>) -> Result<SocketAddr, ParseError> {
    let (host, port) = text.as_str().rsplit_once(':').unwrap_or(("", text.as_str()));
    let host = match host {
        "" | "*" => "[::]",
        name if name.eq_ignore_ascii_case("localhost") => "127.0.0.1",
        address => address,
    };
    match format!("{host}:{port}").parse::<SocketAddr>() {
        Ok(address) if address.port() == 0 => Err(text
            .error("no client could know which port 0 stands for", "write a port from 1 to 65535")),
        Ok(mut address) => {
            // Network rules know an IPv4-mapped address only in its IPv4 form.
            address.set_ip(address.ip().to_canonical());
            Ok(address)
        }
        Err(_) => Err(text.error(
            "this is not an address to listen on",
            "write an IP address and a port, such as `127.0.0.1:9000` or `[::1]:9000`, or `*:9000` \
             for every address",
        )),
    }
}

fn parse_health(text: SpannedText<'_>) -> Result<String, ParseError> {
    let path = text.as_str();
    let is_path_character = |c: char| c.is_ascii_graphic() && !"?#<>`".contains(c);
    if path.starts_with('/')
        && path.len() <= MAX_HEALTH_PATH_BYTES
        && path.chars().all(is_path_character)
    {
        return Ok(path.into());
    }
    Err(text.error(
        "this is not the path of a URL",
        format!(
            "write one such as `/healthz`: up to {MAX_HEALTH_PATH_BYTES} ASCII characters that \
             start with `/`, with no space and no query"
        ),
    ))
}
