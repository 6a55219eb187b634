//! Applies the value of a mutation's expression to an object.

use keelson_expressions::Value as Cel;
use keelson_patch::managed::merge_configuration;
use keelson_patch::{JsonPatchError, try_json_patch};
use keelson_primitives::JsonExt;
use keelson_schema::Type;
use serde_json::Value;

/// `object` with an `Object{...}` merged into it.
pub fn apply_configuration(ty: Type<'_>, object: &Value, value: &Cel<'_>) -> Result<Value, String> {
    let mut config = value.to_json().map_err(|error| error.to_string())?;
    check_type_names(value, "Object")?;
    if let Some(members) = config.as_object_mut() {
        members.retain(|key, _| key != "apiVersion" && key != "kind");
    }
    let mut patched = object.clone();
    merge_configuration(ty, &mut patched, &config).map_err(|fault| format!("error applying patch: {fault}"))?;
    Ok(patched)
}

/// `object` after a list of `JSONPatch{...}`. A `test` that fails leaves it as it was.
pub fn json_patch(object: &Value, value: &Cel<'_>) -> Result<Value, String> {
    let operations = value.to_json().map_err(|error| format!("JSON Patch: {error}"))?;
    for operation in value.as_list().into_iter().flat_map(|list| list.iter()).flatten() {
        if let Some(Ok(Some(operand))) = operation.as_map().map(|fields| fields.field("value"))
            && is_constructed(&operand)
        {
            check_type_names(&operand, operand.type_name())?;
        }
    }
    let mut patched = object.clone();
    match try_json_patch(&mut patched, operations) {
        Ok(()) if ["apiVersion", "kind"].iter().all(|key| patched.at(key) == object.at(key)) => Ok(patched),
        Ok(()) => Err("JSON Patch: apiVersion and kind may not be changed".into()),
        Err(JsonPatchError::TestFailed(_)) => Ok(object.clone()),
        Err(error) => Err(format!("JSON Patch: {error}")),
    }
}

fn is_constructed(value: &Cel<'_>) -> bool {
    value.type_name().split('.').next() == Some("Object")
}

/// The name of a constructor must be the path of the field that it fills.
fn check_type_names(value: &Cel<'_>, path: &str) -> Result<(), String> {
    match value {
        Cel::List(items) => items.iter().flatten().try_for_each(|item| check_type_names(&item, path)),
        Cel::Map(entries) if !is_constructed(value) => {
            entries.iter().flatten().try_for_each(|(_, entry)| check_type_names(&entry, path))
        }
        Cel::Map(_) if value.type_name() != path => Err(format!(
            "type mismatch: unexpected type name {:?}, expected {path:?}, which matches field name path from root Object type",
            value.type_name()
        )),
        Cel::Map(fields) => fields.iter().flatten().try_for_each(|(name, field)| {
            check_type_names(&field, &format!("{path}.{}", name.as_str().unwrap_or_default()))
        }),
        _ => Ok(()),
    }
}
