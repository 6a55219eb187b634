//! Declarations from the types of the API catalog.

use std::collections::HashMap;

use keelson_schema::{ListType, Shape};

use super::Declaration;
use crate::Type;

impl Declaration {
    /// The type of a catalog type's values. Where a type contains itself, the inner one is `dyn`.
    pub fn from_catalog(ty: keelson_schema::Type<'_>) -> Declaration {
        declare(ty, "object", &mut HashMap::new())
    }
}

/// `path` names a struct that has no name of its own.
fn declare(ty: keelson_schema::Type<'_>, path: &str, seen: &mut HashMap<String, Declaration>) -> Declaration {
    match ty.shape() {
        Shape::String | Shape::Duration => Declaration::string(),
        Shape::Bool => Declaration::bool(),
        Shape::Int32 | Shape::Int64 => Declaration::int(),
        Shape::Float => Declaration::double(),
        Shape::Bytes => Declaration::of(Type::Bytes),
        Shape::Time | Shape::MicroTime => Declaration::of(Type::Timestamp),
        Shape::Quantity | Shape::IntOrString | Shape::Any => Declaration::dynamic(),
        Shape::Map(value) => Declaration::map(declare(value, &format!("{path}.@elem"), seen)),
        Shape::List(item) => {
            let list_type = match ty.list_type() {
                ListType::Atomic => "atomic",
                ListType::Set => "set",
                ListType::Map => "map",
            };
            Declaration::list(declare(item, &format!("{path}.@idx"), seen)).identified_by(list_type, ty.list_keys())
        }
        Shape::Struct => {
            let name = ty.model_name().unwrap_or_else(|| path.to_owned());
            if let Some(known) = seen.get(&name) {
                return known.clone();
            }
            seen.insert(name.clone(), Declaration::dynamic());
            let fields = ty.fields().map(|f| (f.name(), declare(f.ty(), &format!("{name}.{}", f.name()), seen)));
            let object = Declaration::object(&name, fields);
            seen.insert(name, object.clone());
            object
        }
    }
}
