//! What follows from the schema of a custom resource: pruning, defaults, validation and rules.
//!
//! A [`Schema`] acts on objects. [`check_defaults`] and [`check_rules`] judge the schema itself, once it is known to
//! be structural. Faults have the same field paths and types of cause as upstream's, because clients match on them.

mod correlation;
mod defaults;
mod json_path;
mod lists;
mod node;
mod place;
mod prune;
mod resources;
mod rules;
mod scale;
mod schema;
mod types;
mod values;

pub use defaults::check_defaults;
pub use json_path::resolve_path;
pub use keelson_expressions::library::re2::check as check_pattern;
pub use resources::MetadataCheck;
pub use rules::check_rules;
pub use scale::ScalePaths;
pub use schema::{Schema, Write};
pub use values::is_known_format;
