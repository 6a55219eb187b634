//! Requests that the server hands on: to a pod's node for logs and streams, or to any port of a pod, service or node.

mod destination;
mod exchange;
mod forward;
mod links;
mod streams;

pub use forward::forward;
pub use streams::{connect, logs};
