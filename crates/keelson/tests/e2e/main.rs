//! Tests of the built binary. Each has a cluster of its own.

mod admission;
mod apply;
mod control_plane;
mod fixtures;
mod gangs;
mod interop;
mod job_gangs;
mod pods;
mod proxy;
mod restart;
mod services;
mod start_up;
mod tokens;
mod volumes;
