//! Carries the streams of a remote command over an upgraded HTTP connection.

pub mod client;
mod session;
mod spdy;
#[cfg(test)]
mod tests;
mod upgrade;
mod websocket;

pub use session::{Outcome, Streams, TerminalSize, Wanted};
pub use upgrade::{Refusal, upgrade};
