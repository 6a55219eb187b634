//! Images and containers: the [`Runtime`] that a node drives, and the [`Builtin`] one.

mod api;
mod builtin;
mod cgroup;
mod error;
mod files;
mod image;
mod shim;
mod spec;
mod usage;

pub use api::*;
pub use builtin::{Builtin, check, end_pods, reset};
pub use error::{Error, Result};
pub use image::{BUILTIN_IMAGE, ImageStore, Reference};
pub use shim::reexec;
pub use usage::*;
