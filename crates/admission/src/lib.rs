//! Admission: plugins that may change or refuse a request after it is authorized and before it is stored.

mod chain;
mod namespace_lifecycle;
mod plugin;

pub use chain::Chain;
pub use plugin::{Lookup, Mutation, Operation, Plugin, Request};
