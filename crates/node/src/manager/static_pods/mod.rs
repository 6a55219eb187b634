//! Pods that the node runs from files of its own, and their mirrors in the API.

mod folder;
mod manifest;
mod mirror;

use std::sync::Arc;

pub use self::folder::watch_manifests;
pub use self::manifest::is_static_uid;
pub use self::mirror::keep_mirrors;
use crate::pod::Pod;

/// No two have the same namespace and name.
pub type StaticPods = Vec<Arc<Pod>>;
