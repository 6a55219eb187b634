//! Strategic merge patch: a merge patch in which the schema says which lists merge, and directives say the rest.

mod list;

use std::collections::HashSet;

use keelson_primitives::Status;
use keelson_schema::{Field, Shape, Type};
use serde_json::Value;

use crate::tree::{Members, drop_null_members, kind_of};

const PATCH: &str = "$patch";
const RETAIN_KEYS: &str = "$retainKeys";
const SET_ORDER: &str = "$setElementOrder/";
const DELETE_FROM_LIST: &str = "$deleteFromPrimitiveList/";

/// Applies a strategic merge patch to an object of type `ty`. After an error `object` is half patched.
pub fn strategic_patch(ty: Type<'_>, object: &mut Value, patch: Value) -> Result<(), Status> {
    match (object, patch) {
        (_, Value::Null) => Ok(()),
        (Value::Object(object), Value::Object(patch)) => merge_object(Some(ty), object, patch),
        (_, other) => {
            Err(Status::bad_request(format!("a strategic merge patch is an object, got {}", kind_of(&other))))
        }
    }
}

/// What the schema says of one member. Inside embedded JSON it says nothing.
#[derive(Clone, Copy, Default)]
struct Rules<'a> {
    field: Option<Field<'a>>,
    ty: Option<Type<'a>>,
}

impl<'a> Rules<'a> {
    fn of(parent: Option<Type<'a>>, name: &str) -> Self {
        let Some(parent) = parent else { return Self::default() };
        if let Shape::Map(values) = parent.shape() {
            return Self { field: None, ty: Some(values) };
        }
        let field = parent.field(name);
        Self { field, ty: field.map(Field::ty) }
    }

    fn has_strategy(self, strategy: &str) -> bool {
        self.field.is_some_and(|field| field.has_patch_strategy(strategy))
    }

    fn merge_key(self) -> Option<&'a str> {
        self.field?.patch_merge_key()
    }

    fn item_type(self) -> Option<Type<'a>> {
        if let Shape::List(items) = self.ty?.shape() { Some(items) } else { None }
    }
}

fn unknown_directive(directive: &Value) -> Status {
    Status::bad_request(format!("unknown patch type: {directive}; {PATCH} is \"replace\" or \"delete\""))
}

fn is_list_directive(name: &str) -> bool {
    name.starts_with(SET_ORDER) || name.starts_with(DELETE_FROM_LIST)
}

fn merge_object(ty: Option<Type<'_>>, object: &mut Members, mut patch: Members) -> Result<(), Status> {
    if let Some(directive) = patch.remove(PATCH) {
        *object = match directive.as_str() {
            Some("replace") => patch,
            Some("delete") => Members::new(),
            _ => return Err(unknown_directive(&directive)),
        };
        return Ok(());
    }
    if let Some(retained) = patch.remove(RETAIN_KEYS) {
        retain_keys(object, &patch, &retained)?;
    }

    // In reverse, so that lists are ordered before anything is deleted from them.
    let directives: Vec<String> = patch.keys().filter(|name| is_list_directive(name)).cloned().collect();
    for directive in directives.iter().rev() {
        let argument = patch.remove(directive).unwrap_or_default();
        if let Some(name) = directive.strip_prefix(SET_ORDER) {
            list::merge_in_order(Rules::of(ty, name), object, name, patch.remove(name), &argument)?;
        } else if let Some(Value::Array(items)) = object.get_mut(&directive[DELETE_FROM_LIST.len()..]) {
            list::delete_scalars(items, &argument)?;
        }
    }

    for (name, patch) in patch {
        let rules = Rules::of(ty, &name);
        match (object.get_mut(&name), patch) {
            (Some(Value::Object(members)), Value::Object(patch)) if rules.has_strategy("replace") => *members = patch,
            (Some(Value::Object(members)), Value::Object(patch)) => merge_object(rules.ty, members, patch)?,
            (Some(Value::Array(items)), Value::Array(patch)) => list::merge(rules, items, patch)?,
            (_, mut patch) => {
                drop_null_members(&mut patch);
                if !patch.is_null() && strip_directives(&mut patch) {
                    object.insert(name, patch);
                } else {
                    object.remove(&name);
                }
            }
        }
    }
    Ok(())
}

/// Clears the members of a union that the patch does not keep.
fn retain_keys(object: &mut Members, patch: &Members, retained: &Value) -> Result<(), Status> {
    let malformed = |why: &str| Status::bad_request(format!("invalid patch format of retainKeys: {why}"));
    let retained = retained.as_array().ok_or_else(|| malformed("expected an array"))?;
    let retained: HashSet<&str> = retained.iter().filter_map(Value::as_str).collect();
    let mut set = patch.iter().filter(|(name, value)| !value.is_null() && !is_list_directive(name));
    if let Some((name, _)) = set.find(|(name, _)| !retained.contains(name.as_str())) {
        return Err(malformed(&format!("the patch sets {name:?} and does not retain it")));
    }
    object.retain(|name, _| retained.contains(name.as_str()));
    Ok(())
}

/// Makes plain content of a part of the patch that has nothing to merge with. Returns whether to keep it: as upstream,
/// an object that bears `$patch` is dropped, whatever it says.
fn strip_directives(value: &mut Value) -> bool {
    match value {
        Value::Object(members) if members.contains_key(PATCH) => return false,
        Value::Object(members) => {
            members.retain(|name, member| name != RETAIN_KEYS && !is_list_directive(name) && strip_directives(member));
        }
        Value::Array(items) => items.retain_mut(strip_directives),
        _ => {}
    }
    true
}
