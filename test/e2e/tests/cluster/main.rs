//! Tests of the agent and its resources, with a real API server, kubelet and containerd.

mod admission;
mod constraints;
mod containers;
mod denials;
mod objects;
mod outages;
mod plugin;
mod policies;
