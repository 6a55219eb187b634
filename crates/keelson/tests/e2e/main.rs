//! Tests of the built binary. Each has a cluster of its own.

mod admission;
mod apply;
mod fixtures;
mod interop;
mod pods;
mod proxy;
mod restart;
mod services;
mod start_up;
mod tokens;
