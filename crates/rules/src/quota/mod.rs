//! What an object counts for in a ResourceQuota, and which quotas it falls under.
//!
//! Admission and the quota controller must agree on both. A resource is its plural with its group.

mod scope;
mod usage;

pub use scope::{Traits, in_scope};
pub use usage::{is_counted_in, usage};
