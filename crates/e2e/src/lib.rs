//! The harness for tests of the built binary.
//!
//! Everything here blocks, and panics with an explanation when it fails, as suits a test.

mod api;
mod cluster;
mod isolation;
mod process;
mod scene;
mod wait;

pub use api::{Answer, Api, Call, Events};
pub use cluster::Cluster;
pub use isolation::{Footprint, isolate, skip};
pub use process::{Finished, Process};
pub use scene::Scene;
pub use wait::{becomes, fetch, until};
