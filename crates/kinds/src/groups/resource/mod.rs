//! The `resource.k8s.io` group, for dynamic resource allocation, and what its kinds share.

mod claim;
mod claim_status;
mod class;
mod device;
mod gated;
mod identifiers;
mod request;
mod slice;
#[cfg(test)]
mod tests;

use crate::validation::Seen;
use crate::validation::expression::validate_device_selector;
use crate::{Field, Resource, Strategy};

pub const RESOURCES: &[Resource] = &[class::RESOURCE, claim::CLAIM, claim::TEMPLATE, slice::RESOURCE];

/// The limit of most lists.
const MAX_ITEMS: usize = 32;
/// The limit of an expression, and of data that only a driver understands.
const MAX_BYTES: usize = 10 * 1024;
const MAX_BINDING_CONDITIONS: usize = 4;
const TAINT_EFFECTS: &[&str] = &["NoExecute", "NoSchedule", "None"];

const fn resource(kind: &'static str, plural: &'static str, strategy: &'static dyn Strategy) -> Resource {
    Resource { returns_deleted_object: true, ..Resource::new(("resource.k8s.io", "v1"), kind, plural, strategy) }
}

/// The items of a list of at most `max`, in which no two may have the same string at the path `key`.
fn set_items<'a>(list: Field<'a>, max: usize, key: &'static str) -> impl Iterator<Item = Field<'a>> {
    let mut seen = Seen::new();
    list.max_items(max)
        .items()
        .inspect(move |item| _ = if key.is_empty() { *item } else { item.field(key) }.unique(&mut seen))
}

fn validate_selectors(holder: Field) {
    for selector in holder.optional("selectors").max_items(MAX_ITEMS).items() {
        let expression = selector.field("cel").require_set("").field("expression").max_bytes(MAX_BYTES);
        expression.when(expression.len() <= MAX_BYTES).check(validate_device_selector);
    }
}

/// Checks a `DeviceConfiguration`.
fn validate_configuration(config: Field) {
    let opaque = config.field("opaque").require_set("");
    identifiers::validate_driver(opaque.field("driver"));
    opaque.field("parameters").require_set("").check(validate_driver_data);
}

fn validate_driver_data(data: Field) {
    if data.value.to_string().len() > MAX_BYTES {
        data.too_long(MAX_BYTES);
    } else if !data.is_object() {
        data.invalid_value("<value omitted>", "must be a valid JSON object");
    }
}

/// Checks the conditions that a pod's binding waits for, on a device or on its allocation.
fn validate_binding_conditions(holder: Field) {
    let (success, failure) = (holder.field("bindingConditions"), holder.field("bindingFailureConditions"));
    for list in [success, failure] {
        set_items(list, MAX_BINDING_CONDITIONS, "").for_each(|condition| _ = condition.qualified_name());
    }
    let awaited: Seen<_> = success.items().map(Field::str).collect();
    for condition in failure.items() {
        let overlaps = awaited.contains(condition.str());
        condition.must(!overlaps, "bindingFailureConditions must not overlap with bindingConditions");
    }
    match (success.is_empty(), failure.is_empty()) {
        (true, false) => success.invalid("bindingConditions are required to use bindingFailureConditions"),
        (false, true) => failure.invalid("bindingFailureConditions are required to use bindingConditions"),
        _ => {}
    }
}
