//! Turns a pod's spec into a sandbox and containers.

mod container;
mod env;
mod etc;
mod image;
pub mod sandbox;
mod services;
mod settings;

pub use container::Launch;
pub use env::expand;
pub use services::Service;
