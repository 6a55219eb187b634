//! What a cluster needs beyond Kubernetes itself. Like the controllers, add-ons speak only the API.

pub mod local_storage;

/// The names by which `--disable` turns an add-on off.
pub const NAMES: [&str; 1] = [local_storage::NAME];
