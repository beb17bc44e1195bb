//! The messages of the protocol. Each descriptor is a named field of the message that carries it.

use serde::{Deserialize, Serialize};
use wasmlsm_confine::files::{Confinement, Program};
use wasmlsm_guest::NetworkConfig;
use wasmlsm_policy::Plan;
use wasmlsm_spin::Application;

use super::fd::PassedFd;

/// A message from the new process to the server.
#[derive(Serialize, Deserialize)]
pub enum ProcessMessage {
    Hello(Hello),
    /// The process has entered its sandbox, and this is the listener of its seccomp filter.
    Confined(Option<PassedFd>),
    /// A step has failed for this reason, and the process is going to exit.
    Failed(String),
}

/// A message from the server to the new process.
#[derive(Serialize, Deserialize)]
pub enum ServerMessage {
    Configure(Box<SandboxConfig>),
    /// An exec'd process may now run its workload.
    Start,
}

/// The first message of a new process.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    /// The pid of the process in the container's pid namespace.
    pub pid_in_container: i32,
    /// The master side of the process's terminal, if it has one.
    pub terminal: Option<PassedFd>,
}

/// Everything that a process needs in order to confine itself and run its workload.
#[derive(Serialize, Deserialize)]
pub struct SandboxConfig {
    pub plan: Plan,
    pub confinement: Confinement,
    /// The Landlock rulesets that were built together with `confinement`.
    pub rulesets: Vec<PassedFd>,
    /// If this is set, the server listens for the denied system calls and for these.
    pub observed_calls: Option<Vec<libc::c_long>>,
    pub workload: Workload,
}

/// What the process runs once it is confined.
#[derive(Serialize, Deserialize)]
pub enum Workload {
    Wasm(WasmConfig),
    Native(Program),
}

/// The compiled code of a Wasm guest. Each descriptor is a read-only mount of one cache entry.
#[derive(Serialize, Deserialize)]
pub enum WasmCode {
    Module(PassedFd),
    /// A Spin application, and the code of each of its components in turn.
    Application(Box<Application>, Vec<PassedFd>),
}

/// The network settings and descriptors of a Wasm guest.
#[derive(Serialize, Deserialize)]
pub struct WasmConfig {
    pub network: NetworkConfig,
    pub code: WasmCode,
    /// The pipe on which the guest's gate sends audit events.
    pub event_pipe: PassedFd,
    /// The page of counters and flags that the gate shares with the server.
    pub shared_state: PassedFd,
    /// The socket for host name lookups, if the policy allows any.
    pub resolver: Option<PassedFd>,
    /// The socket to the task's stores, if it has a runtime configuration.
    pub stores: Option<PassedFd>,
}
