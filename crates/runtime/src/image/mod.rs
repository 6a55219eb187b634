//! Images: their names, their store, and the ways that they get into it.

mod addition;
mod archive;
mod bounds;
mod digest;
mod extended;
mod layer;
pub(crate) mod lookup;
mod manifest;
mod merge;
mod own;
mod pull;
mod reference;
mod registries;
mod session;
mod store;

#[cfg(test)]
pub(crate) use manifest::RunConfig;
pub use own::BUILTIN_IMAGE;
pub(crate) use pull::Pulls;
pub use reference::Reference;
pub use registries::{Mirror, Registries};
pub use store::ImageStore;
pub(crate) use store::{DIRECTORY, Leased};
