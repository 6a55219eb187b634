//! The status of a claim: its allocation, who uses it, and what drivers report.

use std::collections::{BTreeSet, HashMap};

use ipnet::IpNet;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use super::identifiers::validate_device_id;
use super::request::{validate_reference, validate_references, validate_tolerations};
use super::{MAX_ITEMS, set_items};
use crate::validation::Seen;
use crate::validation::metadata::validate_conditions;
use crate::validation::selector::validate_node_selector;
use crate::{Field, Permission, Request};

/// The path of the allocated devices.
pub const RESULTS: &str = "status.allocation.devices.results";

const MAX_CONSUMERS: usize = 256;
const MAX_CONDITIONS: usize = 8;
const MAX_ADDRESSES: usize = 16;

fn device_id(device: &Value) -> [&str; 4] {
    ["driver", "pool", "device", "shareID"].map(|part| device.str_at(part))
}

fn allocated(claim: &Value) -> Seen<[&str; 4]> {
    claim.items_at(RESULTS).iter().map(device_id).collect()
}

/// Drops what drivers reported of devices that this change releases, so that releasing needs no driver.
pub fn forget_released_devices(claim: &mut Value, old: &Value) {
    let (before, after) = (allocated(old), allocated(claim));
    let is_kept = |device: &&Value| !before.contains(device_id(device)) || after.contains(device_id(device));
    let kept: Vec<_> = claim.items_at("status.devices").iter().filter(is_kept).cloned().collect();
    if kept.is_empty() {
        claim.remove_at("status.devices");
    } else {
        claim.set_at("status.devices", kept);
    }
}

pub fn validate(claim: Field, old: &Value) {
    let consumers = claim.optional("status.reservedFor");
    for consumer in set_items(consumers, MAX_CONSUMERS, "uid") {
        ["resource", "name", "uid"].into_iter().for_each(|name| _ = consumer.required(name));
    }
    let is_new = |consumer: Field| !old.items_at("status.reservedFor").contains(consumer.value);
    if !claim.has("status.allocation") {
        consumers.forbidden("may not be specified when `allocated` is not set");
    } else if claim.has("metadata.deletionTimestamp") && consumers.items().any(is_new) {
        consumers
            .forbidden("new entries may not be added while `deallocationRequested` or `deletionTimestamp` are set");
    }

    let allocation = claim.optional("status.allocation");
    match old.opt_at("status.allocation") {
        Some(old) => _ = allocation.immutable(old),
        None => validate_allocation(allocation, claim.at("spec.devices")),
    }

    let (allocated, mut seen) = (allocated(claim.value), Seen::new());
    for device in claim.each("status.devices") {
        let id = device_id(device.value);
        device.when(!seen.insert(id)).duplicate();
        device
            .when(!allocated.contains(id))
            .invalid_value(&id[..3].join("/"), "must be an allocated device in the claim");
        validate_report(device);
    }
}

/// Writing the status is not enough: binding a claim, and reporting for a driver, are permissions of their own.
pub fn authorize(claim: Field, old: &Value, request: &dyn Request) {
    let binds = ["status.allocation", "status.reservedFor"].iter().any(|path| claim.at(path) != old.at(path));
    if binds && let Err(refusal) = request.authorize(Permission { subresource: "binding", ..Permission::default() }) {
        let rule = r#"changing status.allocation or status.reservedFor requires resource="resourceclaims/binding""#;
        claim.field("status.allocation").forbidden(&format!("{rule} permission: {refusal}"));
    }
    // Releasing the devices drops their reports, whoever does it.
    let Some(allocation) = claim.opt_at("status.allocation") else { return };
    let only = |node| json!([{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]);
    let is_local = request.node().is_some_and(|node| *allocation.at("nodeSelector.nodeSelectorTerms") == only(node));
    for name in changed_drivers(claim.value, old) {
        let ask = |verb_prefix| {
            request.authorize(Permission { verb_prefix, subresource: "driver", namespace: claim.namespace(), name })
        };
        if !(is_local && ask("associated-node:").is_ok())
            && let Err(refusal) = ask("arbitrary-node:")
        {
            let rule = r#"changing status.devices requires resource="resourceclaims/driver""#;
            claim.field("status.devices").forbidden(&format!("{rule} permission: {refusal}"));
        }
    }
}

/// The drivers that have a report added, changed or removed.
fn changed_drivers<'a>(claim: &'a Value, old: &'a Value) -> BTreeSet<&'a str> {
    let reports = |claim: &'a Value| claim.items_at("status.devices").iter().map(|report| (device_id(report), report));
    let (before, after): (HashMap<_, _>, HashMap<_, _>) = (reports(old).collect(), reports(claim).collect());
    before
        .keys()
        .chain(after.keys())
        .filter(|id| before.get(*id) != after.get(*id))
        .map(|[driver, ..]| *driver)
        .collect()
}

fn validate_allocation(allocation: Field, requested: &Value) {
    allocation.optional("nodeSelector").check(validate_node_selector);
    for result in allocation.optional("devices.results").max_items(MAX_ITEMS).items() {
        validate_reference(result.field("request"), requested);
        validate_device_id(result);
        validate_tolerations(result);
        super::validate_binding_conditions(result);
    }
    // A class and a claim may each contribute a full list.
    for config in allocation.optional("devices.config").max_items(2 * MAX_ITEMS).items() {
        config.required("source").one_of(&["FromClaim", "FromClass"]);
        validate_references(config, requested);
        super::validate_configuration(config);
    }
}

fn validate_report(device: Field) {
    validate_device_id(device);
    device.optional("conditions").check(validate_conditions).max_items(MAX_CONDITIONS);
    device.optional("data").check(super::validate_driver_data);
    let network = device.optional("networkData");
    network.optional("interfaceName").max_bytes(256);
    network.optional("hardwareAddress").max_bytes(128);
    for address in set_items(network.optional("ips"), MAX_ADDRESSES, "") {
        match address.str().parse::<IpNet>().map(|parsed| parsed.to_string()) {
            Ok(canonical) => {
                _ = address.must(canonical == address.str(), &format!("must be in canonical form ({canonical:?})"))
            }
            Err(_) => address.invalid("must be a valid address in CIDR form, (e.g. 10.9.8.7/24 or 2001:db8::1/64)"),
        }
    }
}
