//! Tests of the behaviours that Kubernetes requires of a cluster. They hold for upstream's too: set
//! `KEELSON_TEST_KUBECONFIG` to run them on any cluster.
//!
//! A `Covers:` line names, by a part of its codename, a behaviour that the test checks in full.
//! `cargo xtask conformance` counts them.

mod auth;
mod config;
mod discovery;
mod extension;
mod fixtures;
mod kubectl;
mod lifecycle;
mod lists;
mod namespaces;
mod network;
mod nodes;
mod pods;
mod quota;
mod storage;
mod watches;
mod workloads;
