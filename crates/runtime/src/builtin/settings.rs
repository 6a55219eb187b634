//! What an operator may choose about the built-in runtime.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::image::Registries;
use crate::shim::rotation::LogRotation;

/// The settings of a [`Builtin`](super::Builtin) runtime. A container keeps those that it was started with.
#[derive(Debug, Clone, Default)]
pub struct BuiltinSettings {
    pub registries: Registries,
    pub log_rotation: LogRotation,
    /// The OCI runtime of each RuntimeClass handler: a path, or a name on `PATH`.
    pub handlers: BTreeMap<String, PathBuf>,
}
