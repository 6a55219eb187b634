//! Custom resources.
//!
//! `controller` follows the CustomResourceDefinitions, writes the `status` that each should have, and puts a
//! [`Definition`] for each established one into the registry. From there its objects take the same pipeline as any
//! others, which turns to a [`Custom`] for what a built-in kind has in its strategy.

mod cleanup;
mod columns;
mod controller;
mod conversion;
mod definition;
mod json_path;
mod outline;
mod priority;
mod reading;
mod review;
mod rules;
mod status;

pub use controller::{Backlog, start};
pub use conversion::Rehearsal;
pub use definition::{Custom, Definition};
pub use priority::version_priority;
pub use status::begin_deletion;

/// The resource that defines the others.
pub const DEFINITIONS: &str = "customresourcedefinitions.apiextensions.k8s.io";
