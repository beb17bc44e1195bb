//! The connections to one Redis server. They are opened when needed, and dropped on any failure, so
//! a server that has been down is used again as soon as it is back.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use redis::aio::MultiplexedConnection;
use redis::io::AsyncDNSResolver;
use redis::{AsyncConnectionConfig, Client, ConnectionAddr, RedisFuture, TlsCertificates};
use tokio::sync::{Semaphore, SemaphorePermit};
use wasmlsm_policy::rule::{HostName, Protocol};
use wasmlsm_policy::{NetAccess, NetOp, NetVerdict};

use super::commands;
use crate::protocol::{Failure, Operation, Outcome};

/// The most connections to one server. Each carries one operation at a time, because a
/// compare-and-swap needs a connection to itself.
const MAX_CONNECTIONS: usize = 8;
/// A connection that has been idle for longer is tested before it is used. An operation is never
/// sent again, because an increment must not happen twice.
const TEST_AFTER: Duration = Duration::from_millis(100);
const TEST_TIMEOUT: Duration = Duration::from_secs(1);

/// Finds the addresses of a host name. The list is empty if it has none.
pub type Resolve =
    Box<dyn Fn(HostName) -> Pin<Box<dyn Future<Output = Vec<IpAddr>> + Send>> + Send + Sync>;

/// Decides which addresses a server may be reached at.
pub struct Network {
    pub resolve: Resolve,
    pub ceilings: Vec<NetAccess>,
}

impl Network {
    async fn addresses_of(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
        let name = HostName::new(host);
        let found = match &name {
            Some(name) => (self.resolve)(name.clone()).await,
            None => Vec::from_iter(host.parse().ok()),
        };
        if found.is_empty() {
            return Err(Failure::UnknownHost);
        }
        let is_allowed = |address: &SocketAddr| {
            self.ceilings.iter().all(|ceiling| {
                let verdict = ceiling.evaluate_resolved(
                    NetOp::Connect,
                    Protocol::Tcp,
                    *address,
                    name.as_slice(),
                );
                matches!(verdict, NetVerdict::Allowed)
            })
        };
        let allowed = Vec::from_iter(
            found.into_iter().map(|ip| SocketAddr::new(ip, port)).filter(is_allowed),
        );
        if allowed.is_empty() { Err(Failure::AboveCeiling) } else { Ok(allowed) }
    }
}

pub struct Connections {
    client: Client,
    network: Arc<Network>,
    turns: Semaphore,
    /// Each connection that is not in use, with the time of its last use.
    idle: Mutex<Vec<(MultiplexedConnection, Instant)>>,
}

/// Hands the client the addresses that have been checked, so that it does not resolve a host name
/// again and get others.
struct CheckedAddresses(Vec<SocketAddr>);

impl AsyncDNSResolver for CheckedAddresses {
    fn resolve<'a, 'b: 'a>(
        &'a self,
        _host: &'b str,
        _port: u16,
    ) -> RedisFuture<'a, Box<dyn Iterator<Item = SocketAddr> + Send + 'a>> {
        Box::pin(async { Ok(Box::new(self.0.iter().copied()) as Box<_>) })
    }
}

impl Connections {
    pub fn new(url: &str, roots: &str, network: &Arc<Network>) -> Result<Self> {
        let client =
            Client::open(url).and_then(|client| match client.get_connection_info().addr() {
                ConnectionAddr::TcpTls { .. } => {
                    let root_cert = Some(roots.into());
                    Client::build_with_tls(url, TlsCertificates { client_tls: None, root_cert })
                }
                _ => Ok(client),
            });
        let client = client.map_err(|_| anyhow!("the TLS root certificates are not valid"))?;
        let turns = Semaphore::new(MAX_CONNECTIONS);
        Ok(Self { client, network: network.clone(), turns, idle: Mutex::default() })
    }

    /// The caller of [`Self::execute`] must hold the result.
    pub async fn wait_for_turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    pub async fn execute(&self, operation: Operation) -> Outcome {
        let mut connection = match self.take_idle().await {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let reply = commands::execute(&mut connection, operation).await?;
        self.idle().push((connection, Instant::now()));
        Ok(reply)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(MultiplexedConnection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn take_idle(&self) -> Option<MultiplexedConnection> {
        let (mut connection, last_use) = self.idle().pop()?;
        if last_use.elapsed() > TEST_AFTER {
            let ping = redis::cmd("PING");
            let answer = tokio::time::timeout(TEST_TIMEOUT, ping.exec_async(&mut connection)).await;
            if !matches!(answer, Ok(Ok(()))) {
                self.idle().clear();
                return None;
            }
        }
        Some(connection)
    }

    async fn connect(&self) -> Result<MultiplexedConnection, Failure> {
        let (ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. }) =
            self.client.get_connection_info().addr()
        else {
            return Err(Failure::Unreachable);
        };
        let addresses = self.network.addresses_of(host, *port).await?;
        // The whole operation has one deadline, which the caller enforces.
        let config = AsyncConnectionConfig::new()
            .set_connection_timeout(None)
            .set_response_timeout(None)
            .set_dns_resolver(CheckedAddresses(addresses));
        Ok(self.client.get_multiplexed_async_connection_with_config(&config).await?)
    }
}
