//! Tests of the catalog and the codecs, through the public API.

mod catalog;
mod json;
mod normal;
mod properties;
mod protobuf;
mod yaml;

use keelson_schema::{Catalog, Type};

/// A built-in type, by its OpenAPI name or the end of that, such as `core.v1.PodSpec`.
fn ty(name: &str) -> Type<'static> {
    let is_it = |ty: &Type| name.ends_with(ty.name()) && ty.model_name().unwrap().ends_with(&format!(".{name}"));
    Catalog::builtin().named_types().find(is_it).unwrap_or_else(|| panic!("no type {name}"))
}
