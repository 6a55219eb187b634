//! Requests that the server hands on: to a pod's node for logs and streams, or to any port of a pod, service or node.

mod destination;
mod exchange;
mod forward;
mod kubelet;
mod links;
mod streams;
mod translate;

pub use exchange::splice;
pub use forward::{anonymous_headers, end_to_end, forward};
pub use kubelet::{KubeletAccess, read_kubelet};
pub use streams::{connect, logs};
