//! Carries exec, attach and port-forward over an upgraded HTTP connection, as a server and as a client.
//!
//! Every queue is bounded, so a slow reader slows the writer down and nothing is dropped.

pub mod client;
pub mod remote;
mod session;
mod spdy;
#[cfg(test)]
mod tests;
mod transport;
mod upgrade;
mod websocket;

pub use session::{Outcome, Streams, TerminalSize, Wanted};
pub use transport::Connection;
pub use upgrade::{CommandHandshake, Refusal, TunnelHandshake, upgrade, upgrade_port_forward};
