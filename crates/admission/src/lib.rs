//! Admission: plugins that may change or refuse a request after it is authorized and before it is stored.

mod chain;
mod default_class;
mod limit_ranger;
mod namespace_lifecycle;
mod plugin;
mod priority;
mod runtime_class;
mod secret_references;
mod service_account;
mod storage;
mod taints;
mod topology_labels;

pub use chain::Chain;
pub use plugin::{Lookup, Mutation, Operation, Plugin, Request};
