//! The type and metadata of a resource, and of those that are embedded in it.

use keelson_primitives::{FieldError, FieldErrorKind, FieldErrors, JsonExt, names};
use keelson_schema::{Catalog, Error, Type};
use serde_json::{Map, Value, json};

use crate::node::Node;
use crate::place::{Faults, Place};

/// Checks the metadata of an embedded resource. The paths that it reports start inside the metadata.
pub type MetadataCheck = fn(&Value) -> FieldErrors;

pub(crate) fn object_meta() -> Type<'static> {
    Catalog::builtin().named("meta.k8s.io", "v1", "ObjectMeta").expect("the catalog has ObjectMeta")
}

/// Brings a resource's metadata into normal form, and adds the paths of its unknown fields to `unknown`.
pub(crate) fn coerce_one(resource: &mut Value, place: &Place, unknown: &mut Vec<String>) -> Result<(), Error> {
    let fault = |name, problem| Error::BadValue { path: place.path().field(name).to_string(), problem };
    if let Some(name) = ["apiVersion", "kind"].into_iter().find(|it| resource.get(it).is_some_and(|it| !it.is_string()))
    {
        return Err(fault(name, "must be a string".to_owned()));
    }
    let Some(metadata) = resource.get_mut("metadata") else { return Ok(()) };
    if metadata.is_null() {
        *metadata = json!({});
    }
    let report =
        keelson_schema::normalize(object_meta(), metadata).map_err(|error| fault("metadata", error.to_string()))?;
    unknown.extend(report.unknown.iter().map(|inner| place.path().field("metadata").field(inner).to_string()));
    Ok(())
}

/// Coerces every embedded resource.
pub(crate) fn coerce(node: &Node, value: &mut Value, unknown: &mut Vec<String>) -> Result<(), Error> {
    each_embedded(node, value, &Place::ROOT, &mut |resource, place| coerce_one(resource, place, unknown))
}

/// Coerces every embedded resource and drops what is malformed, as a stored object must be readable under any
/// schema. Says whether anything changed.
pub(crate) fn repair(node: &Node, value: &mut Value) -> bool {
    let mut changed = false;
    let _infallible = each_embedded(node, value, &Place::ROOT, &mut |resource, _| {
        let Some(members) = resource.as_object_mut() else { return Ok(()) };
        let count = members.len();
        members.retain(|name, member| member.is_string() || !matches!(name.as_str(), "apiVersion" | "kind"));
        changed |= members.len() < count;
        if let Some(metadata) = members.get_mut("metadata") {
            let repaired = Value::Object(metadata.entries_at("").filter_map(well_formed).flatten().collect());
            changed |= repaired != *metadata;
            *metadata = repaired;
        }
        Ok(())
    });
    changed
}

/// Metadata with this one field, in normal form.
fn well_formed((name, value): (&str, &Value)) -> Option<Map<String, Value>> {
    let mut metadata = json!({name: value});
    keelson_schema::normalize(object_meta(), &mut metadata).ok()?;
    metadata.as_object_mut().map(std::mem::take)
}

fn each_embedded(
    node: &Node,
    value: &mut Value,
    place: &Place,
    visit: &mut impl FnMut(&mut Value, &Place) -> Result<(), Error>,
) -> Result<(), Error> {
    if !node.holds.resources {
        return Ok(());
    }
    if node.is_embedded {
        visit(value, place)?;
    }
    match (value, &node.items) {
        (Value::Object(members), _) => members.iter_mut().try_for_each(|(name, member)| {
            node.member(name).map_or(Ok(()), |inner| each_embedded(inner, member, &node.place_of(place, name), visit))
        }),
        (Value::Array(items), Some(inner)) => (items.iter_mut().enumerate())
            .try_for_each(|(index, item)| each_embedded(inner, item, &Place::Index(place, index), visit)),
        _ => Ok(()),
    }
}

/// Checks every embedded resource.
pub(crate) fn validate(node: &Node, value: &Value, place: &Place, check_metadata: MetadataCheck, faults: &mut Faults) {
    node.walk(value, place, |holds| holds.resources, &mut |node, value, place| {
        if node.is_embedded {
            validate_one(value, place, check_metadata, faults);
        }
    });
}

pub(crate) fn validate_one(resource: &Value, place: &Place, check_metadata: MetadataCheck, faults: &mut Faults) {
    if !resource.is_object() {
        return;
    }
    for name in ["apiVersion", "kind"] {
        let place = Place::Field(place, name);
        match resource.get(name) {
            None => faults.add(&place, FieldErrorKind::Required, || (None, "must not be empty".to_owned())),
            Some(value) => type_fault(name, value).into_iter().for_each(|rule| faults.invalid(&place, value, &rule)),
        }
    }
    let Some(metadata) = resource.opt_at("metadata") else { return };
    let (place, mut typed) = (Place::Field(place, "metadata"), metadata.clone());
    if let Err(error) = keelson_schema::normalize(object_meta(), &mut typed) {
        return faults.invalid(&place, metadata, &error.to_string());
    }
    // An embedded resource needs no name.
    if typed.str_at("name").is_empty() {
        typed.set_at("name", "unnamed");
    }
    let placed = |error: FieldError| FieldError { path: place.path().field(error.path.as_str()), ..error };
    faults.extend(check_metadata(&typed).into_iter().map(placed));
}

fn type_fault(name: &str, value: &Value) -> Option<String> {
    match value.as_str() {
        None => Some("must be a string".to_owned()),
        Some("") => Some("must not be empty".to_owned()),
        Some(kind) if name == "kind" => {
            let faults = names::dns_1035_label(&kind.to_lowercase());
            (!faults.is_empty())
                .then(|| format!("may have mixed case, but should otherwise match: {}", faults.join(",")))
        }
        Some(text) => (text.matches('/').count() > 1).then(|| format!("unexpected GroupVersion string: {text}")),
    }
}
