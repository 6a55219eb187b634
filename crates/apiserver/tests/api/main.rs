//! Drives a whole API server over an in-memory store.

mod access;
mod connections;
mod deletion;
mod discovery;
mod reads;
mod services;
mod support;
mod tokens;
mod writes;
