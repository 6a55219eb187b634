//! One device of a ResourceSlice: its attributes, capacities, counters and taints.

use keelson_primitives::{JsonExt, Quantity, names};

use super::identifiers::validate_attribute_name;
use super::{MAX_ITEMS, TAINT_EFFECTS, set_items};
use crate::Field;

const MAX_ATTRIBUTE_VALUES: usize = 48;
const VALUE_MAX_BYTES: usize = 64;
const MAX_TAINTS: usize = 16;
const MAX_CONSUMED_SETS: usize = 2;
const MAX_VALID_VALUES: usize = 10;
const LIST_VALUES: [&str; 4] = ["bools", "ints", "strings", "versions"];

/// Whether a device has something that is costly to allocate, which lowers the limit of its slice.
pub fn is_advanced(device: Field) -> bool {
    let is_list = |(_, attribute): (_, Field)| LIST_VALUES.iter().any(|list| attribute.has(list));
    device.has("taints") || device.has("consumesCounters") || device.optional("attributes").entries().any(is_list)
}

pub fn validate(device: Field) {
    device.field("name").dns_label();
    let (attributes, capacities) = (device.optional("attributes"), device.optional("capacity"));
    let limit = |count: usize, max: usize, what: &str| {
        if count > max {
            device.invalid_value(&count.to_string(), &format!("the total number of {what} must not exceed {max}"));
        }
    };
    limit(attributes.len() + capacities.len(), MAX_ITEMS, "attributes and capacities");
    let values = |(_, it): (_, Field)| LIST_VALUES.iter().map(|list| it.items_at(list).len()).sum::<usize>().max(1);
    limit(attributes.entries().map(values).sum(), MAX_ATTRIBUTE_VALUES, "attribute values");

    for (name, attribute) in attributes.entries() {
        validate_attribute_name(attributes, name);
        validate_attribute(attribute);
    }
    for (name, capacity) in capacities.entries() {
        validate_attribute_name(capacities, name);
        let Some(policy) = capacity.child("requestPolicy") else { continue };
        if device.bool_at("allowMultipleAllocations") {
            validate_policy(policy, capacity.field("value").quantity());
        } else {
            policy.forbidden("allowMultipleAllocations must be true");
        }
    }
    for taint in device.optional("taints").max_items(MAX_TAINTS).items() {
        taint.field("key").qualified_name();
        taint.optional("value").format(names::label_value);
        taint.required("effect").one_of(TAINT_EFFECTS);
    }
    for consumed in set_items(device.optional("consumesCounters"), MAX_CONSUMED_SETS, "counterSet") {
        validate_counters(consumed, "counterSet");
    }
    super::validate_binding_conditions(device);
    validate_node_mappings(device);
}

/// Checks a set of counters, or the use of one, whose name is in the field `name`.
pub fn validate_counters(set: Field, name: &'static str) {
    set.required(name).dns_label();
    let counters = set.required("counters").max_items(MAX_ITEMS);
    counters.entries().for_each(|(name, _)| _ = counters.text_format(name, names::dns_label));
}

fn validate_attribute(attribute: Field) {
    let rule = "exactly one value must be specified";
    attribute.require(rule).must(attribute.len() == 1, rule);
    for text in attribute.child("string").into_iter().chain(attribute.each("strings")) {
        text.max_bytes(VALUE_MAX_BYTES);
    }
    for version in attribute.child("version").into_iter().chain(attribute.each("versions")) {
        let is_semantic = semver::Version::parse(version.str()).is_ok();
        version.max_bytes(VALUE_MAX_BYTES).must(is_semantic, "must be a string compatible with semver.org spec 2.0.0");
    }
}

fn validate_node_mappings(device: Field) {
    for (name, mapping) in device.optional("nodeAllocatableResourceMappings").entries() {
        let is_of_node = matches!(name, "cpu" | "memory" | "ephemeral-storage") || name.starts_with("hugepages-");
        mapping.when(!is_of_node).invalid_value(name, "must be a node allocatable resource name");
        let multiplier = mapping.optional("allocationMultiplier");
        multiplier.must(multiplier.quantity() > Quantity::ZERO, "must be positive");
        let key = mapping.optional("capacityKey");
        key.must(!key.is_empty(), "capacityKey must not be an empty string");
        key.unless_empty().when(device.at("capacity").get(key.str()).is_none()).not_found();
    }
}

/// Checks how requests for a share of `capacity` are rounded.
fn validate_policy(policy: Field, capacity: Quantity) {
    let default = |form: &str| {
        let default = policy.field("default").require_set(&format!("required when {form} is defined"));
        default.is_live().then(|| default.quantity())
    };
    match (policy.child("validValues"), policy.child("validRange")) {
        (Some(_), Some(_)) => policy.forbidden(r#"cannot specify "validValues" and "validRange" at the same time"#),
        (Some(values), None) => default("validValues").into_iter().for_each(|it| validate_values(values, it, capacity)),
        (None, Some(range)) => default("validRange").into_iter().for_each(|it| validate_range(range, it, capacity)),
        (None, None) => {}
    }
}

fn validate_values(values: Field, default: Quantity, capacity: Quantity) {
    for (value, next) in values.items().zip(values.items().skip(1)) {
        next.must(value.quantity() <= next.quantity(), "values must be sorted in ascending order");
    }
    for value in set_items(values, MAX_VALID_VALUES, "") {
        value.must(value.quantity() <= capacity, &format!("option is larger than capacity value: {capacity}"));
    }
    let has_default = values.items().any(|value| value.quantity() == default);
    values.must(has_default, "default value is not valid according to the requestPolicy");
}

fn validate_range(range: Field, default: Quantity, capacity: Quantity) {
    let Some(min) = range.child("min") else {
        return range.field("min").missing("required when validRange is defined");
    };
    let (low, max, step) = (min.quantity(), range.optional("max"), range.optional("step"));
    let high = range.has("max").then(|| max.quantity());
    min.must(low <= capacity, &format!("min is larger than capacity value: {capacity}"));
    max.must(low <= max.quantity(), &format!("min is larger than max: {}", max.quantity()));
    max.must(max.quantity() <= capacity, &format!("max is larger than capacity value: {capacity}"));
    let is_within = low <= default && high.is_none_or(|high| default <= high);
    range.field("default").when(!is_within).invalid_value(&default.to_string(), "default must be between min and max");

    let stride = step.quantity();
    if stride <= Quantity::ZERO {
        return step.invalid("must be greater than zero");
    }
    step.must(low + stride <= capacity, &format!("one step is larger than capacity value: {capacity}"));
    for value in [default].into_iter().chain(high) {
        let is_on_step = value.value().wrapping_sub(low.value()).checked_rem(stride.value()) == Some(0);
        step.must(is_on_step, &format!("value is not a multiple of a given step ({stride}) from ({low})"));
    }
}
