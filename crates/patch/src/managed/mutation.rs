//! The merge of a mutating admission policy: an apply that has no manager, and so removes nothing.

use keelson_schema::{Shape, Type};
use serde_json::Value;

use super::merge::overlay;
use super::schema::Schema;
use super::validate::faults_in;

/// Lays `config` over `object`. It may hold no atomic value, since that would drop the parts that it leaves out.
pub fn merge_configuration(ty: Type<'_>, object: &mut Value, config: &Value) -> Result<(), String> {
    let faults = faults_in(ty, config);
    if !faults.is_empty() {
        return Err(format!("failed to convert patch object to typed object: {}", faults.join("; ")));
    }
    let mut atomics = Vec::new();
    find_atomics(Schema::of(ty), config, "", &mut atomics);
    if !atomics.is_empty() {
        let paths = atomics.join(", ");
        return Err(format!("invalid ApplyConfiguration: may not mutate atomic arrays, maps or structs: {paths}"));
    }
    overlay(Schema::of(ty), object, config);
    Ok(())
}

/// As upstream, it does not look at the values of a map, nor at what has no schema.
fn find_atomics(schema: Schema<'_>, value: &Value, path: &str, found: &mut Vec<String>) {
    let Some(ty) = schema.ty else { return };
    if schema.is_atomic() && (value.is_object() || value.is_array()) {
        found.push(path.to_owned());
    }
    match (value, ty.shape()) {
        (Value::Object(members), _) => {
            for (name, member) in members {
                if let (schema, true) = schema.member(name) {
                    find_atomics(schema, member, &format!("{path}.{name}"), found);
                }
            }
        }
        (Value::Array(items), Shape::List(item_type)) => {
            for (at, item) in items.iter().enumerate() {
                find_atomics(Schema::of(item_type), item, &format!("{path}[{at}]"), found);
            }
        }
        _ => {}
    }
}
