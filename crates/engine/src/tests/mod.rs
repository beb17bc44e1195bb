//! Tests that span several modules. They need no root, containerd, network or special kernel.
//!
//! Landlock is not applied, so every denial that these tests see comes from the gate.

mod cache;
mod code;
mod files;
mod fixture;
mod guests;
mod imports;
mod network;
mod problems;
mod review;
mod routes;
mod taint;
