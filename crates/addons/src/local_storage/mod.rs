//! A default StorageClass whose volumes are directories on the node of the first pod to use them.
//!
//! ```text
//! volumes/pvc-UID    in the node's data directory; UID is the claim's
//! ```

mod class;
mod directories;
mod provisioner;

pub use class::keep_class;
pub use directories::reset;
pub use provisioner::provision;

/// The add-on's name.
pub const NAME: &str = "local-storage";
/// The user that it acts as.
pub const USER: &str = "system:keelson:local-storage";

const PROVISIONER: &str = "keelson.dev/local";
