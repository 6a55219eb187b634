//! What a claim asks for: requests, constraints and configuration.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::identifiers::validate_full_attribute_name;
use super::{MAX_ITEMS, TAINT_EFFECTS, set_items};
use crate::defaults::Defaults;
use crate::{Context, Field};

const MAX_ALTERNATIVES: usize = 8;
const ONE_FORM: &str = "exactly one of `exactly` or `firstAvailable` is required";

pub fn default_request(request: &mut Value) {
    let defaults = |wanted: &mut Value| {
        if wanted.or_set_text("allocationMode", "ExactCount").str_at("allocationMode") == "ExactCount" {
            wanted.or_set("count", 1);
        }
        default_tolerations(wanted);
    };
    request.within("exactly", defaults).each("firstAvailable", defaults);
}

pub fn default_tolerations(holder: &mut Value) {
    holder.each("tolerations", |toleration| _ = toleration.or_set_text("operator", "Equal"));
}

/// Checks a `DeviceClaim`.
pub fn validate_devices(devices: Field, context: Context) {
    set_items(devices.optional("requests"), MAX_ITEMS, "name").for_each(validate_request);
    for constraint in devices.optional("constraints").max_items(MAX_ITEMS).items() {
        validate_references(constraint, devices.value);
        match constraint.child("matchAttribute").or_else(|| constraint.child("distinctAttribute")) {
            Some(attribute) => validate_full_attribute_name(attribute),
            None if context.gates.enabled("DRAConsumableCapacity") => {
                let rule = r#"exactly one of "matchAttribute" or "distinctAttribute" is required"#;
                constraint.field("matchAttribute").missing(rule);
            }
            None => constraint.field("matchAttribute").missing(""),
        }
    }
    for config in devices.optional("config").max_items(MAX_ITEMS).items() {
        validate_references(config, devices.value);
        super::validate_configuration(config);
    }
}

/// Checks that the `requests` of a constraint or a configuration are among those of `devices`.
pub fn validate_references(holder: Field, devices: &Value) {
    set_items(holder.optional("requests"), MAX_ITEMS, "").for_each(|name| validate_reference(name, devices));
}

/// Checks that a string is `request` or `request/subrequest` of `devices`.
pub fn validate_reference(reference: Field, devices: &Value) {
    let mut steps = reference.str().split('/');
    let found =
        ["requests", "firstAvailable"].into_iter().zip(steps.by_ref()).try_fold(devices, |parent, (list, name)| {
            reference.text_format(name, names::dns_label);
            parent.items_at(list).iter().take(MAX_ITEMS).find(|request| request.str_at("name") == name)
        });
    let rule = "must be the name of a request in the claim or the name of a request and a subrequest separated by '/'";
    reference.must(found.is_some() && steps.next().is_none(), rule);
}

pub fn validate_tolerations(holder: Field) {
    for toleration in holder.each("tolerations") {
        toleration.optional("key").qualified_name();
        let value = toleration.optional("value");
        match toleration.field("operator").one_of(&["Equal", "Exists"]).str() {
            "Exists" => value.invalid("must be empty for operator `Exists`"),
            "Equal" => _ = value.format(names::label_value),
            _ => {}
        }
        toleration.optional("effect").one_of(TAINT_EFFECTS);
    }
}

fn validate_request(request: Field) {
    request.field("name").dns_label();
    match (request.child("exactly"), request.child("firstAvailable")) {
        (None, None) => request.missing(ONE_FORM),
        (Some(_), Some(_)) => request.invalid(&format!("{ONE_FORM}, but multiple fields are set")),
        (Some(wanted), None) => validate_wanted(wanted),
        (None, Some(alternatives)) => {
            for wanted in set_items(alternatives, MAX_ALTERNATIVES, "name") {
                wanted.field("name").dns_label();
                validate_wanted(wanted);
            }
        }
    }
}

/// Checks what an exact request and a subrequest have in common.
fn validate_wanted(wanted: Field) {
    wanted.required("deviceClassName").dns_subdomain();
    super::validate_selectors(wanted);
    match wanted.field("allocationMode").one_of(&["All", "ExactCount"]).str() {
        "All" => wanted.optional("count").invalid("must not be specified when allocationMode is 'All'"),
        "ExactCount" => _ = wanted.field("count").must(wanted.int_at("count") > 0, "must be greater than zero"),
        _ => {}
    }
    validate_tolerations(wanted);
}
