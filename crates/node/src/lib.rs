//! Runs the pods that are bound to this machine.
//!
//! Each pod has a worker that keeps its state, asks the pure planner in `lifecycle` what to do, and does it. Workers
//! wake on an event or on a deadline of their own; nothing is synchronised periodically.

mod admission;
mod context;
mod launch;
mod layout;
mod lifecycle;
mod machine;
mod manager;
mod node;
mod objects;
mod pod;
mod probe;
mod registration;
mod server;
mod volumes;
mod worker;

pub use layout::reset;
pub use node::{Config, Node, StartError};
pub use volumes::remove_tree;
