//! Drives a whole API server over an in-memory store.

mod access;
mod admission;
mod allocation;
mod connections;
mod deletion;
mod discovery;
mod exact_values;
mod extensions;
mod limits;
mod operations;
mod quota;
mod reads;
mod server_owned;
mod services;
mod shards;
mod support;
mod tokens;
mod workloads;
mod writes;
