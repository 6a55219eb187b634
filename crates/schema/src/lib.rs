//! The API catalog, and what follows from a schema alone: normal form, defaults, JSON, YAML and protobuf.

mod catalog;
mod error;
pub mod json;
mod normal;
mod path;
pub mod protobuf;
mod strict;
mod time;
pub mod yaml;

pub use catalog::{Builder, Catalog, Fact, Field, FieldSpec, Layout, ListType, Shape, Type, TypeId};
pub use error::{Error, MAX_DEPTH, STACK_BYTES};
pub use normal::{Report, apply_defaults, normalize};
pub use time::parse_duration;
