//! ResourceSlice.

use keelson_primitives::{JsonExt, time};
use serde_json::Value;

use super::identifiers::{validate_driver, validate_pool};
use super::{device, gated, set_items};
use crate::defaults::Defaults;
use crate::validation::selector::validate_node_selector;
use crate::{Column, Context, Field, Resource, SelectableField, Strategy, table};

const MAX_DEVICES: usize = 128;
const MAX_ADVANCED_DEVICES: usize = 64;
const MAX_COUNTER_SETS: usize = 8;
/// The ways to say which nodes reach a slice's devices. A device has all but the last.
const PLACEMENTS: [&str; 4] = ["nodeName", "nodeSelector", "allNodes", "perDeviceNodeSelection"];

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    generation_tracks: &["spec"],
    selectable_fields: &[SelectableField::at(&["spec.nodeName"]), SelectableField::at(&["spec.driver"])],
    columns: &[
        Column::NAME,
        Column::string("Node", "The node that has the devices.", "spec.nodeName"),
        Column::string("Driver", "The driver that publishes them.", "spec.driver"),
        Column::string("Pool", "The pool that they belong to.", "spec.pool.name"),
        Column::AGE,
    ],
    ..super::resource("ResourceSlice", "resourceslices", &Slice)
};

struct Slice;

impl Strategy for Slice {
    fn default(&self, slice: &mut Value) {
        slice.each("spec.devices", |device| {
            _ = device.each("taints", |taint| _ = taint.or_set("timeAdded", time::now()))
        });
    }

    fn prepare_create(&self, slice: &mut Value, context: Context) {
        self.prepare_update(slice, &Value::Null, context);
    }

    fn prepare_update(&self, slice: &mut Value, old: &Value, context: Context) {
        gated::drop_disabled(gated::SLICE, slice, old, context);
    }

    fn validate(&self, slice: Field, _: Context) {
        let spec = slice.field("spec");
        validate_driver(spec.field("driver"));
        validate_pool(spec.field("pool.name"));
        spec.field("pool.resourceSliceCount").positive();
        spec.field("pool.generation").non_negative();
        validate_placement(spec, &PLACEMENTS);
        let terms = spec.optional("nodeSelector").field("nodeSelectorTerms");
        terms.must(terms.len() == 1, "must have exactly one node selector term");

        let has_both = spec.has("sharedCounters") && spec.has("devices");
        spec.when(has_both).invalid_value("", "only one of `sharedCounters` or `devices` is allowed");
        for counters in set_items(spec.optional("sharedCounters"), MAX_COUNTER_SETS, "name") {
            device::validate_counters(counters, "name");
        }

        let devices = spec.optional("devices");
        let max = if devices.items().any(device::is_advanced) { MAX_ADVANCED_DEVICES } else { MAX_DEVICES };
        for device in set_items(devices, max, "name") {
            device::validate(device);
            if spec.bool_at("perDeviceNodeSelection") {
                validate_placement(device, &PLACEMENTS[..3]);
            } else if PLACEMENTS.iter().any(|name| device.has(name)) {
                let rule = "`nodeName`, `nodeSelector` and `allNodes` can only be set if `perDeviceNodeSelection` is \
                    set to true in the ResourceSlice spec";
                device.invalid_value(device.str_at("name"), rule);
            }
        }
    }

    fn validate_update(&self, slice: Field, old: &Value, context: Context) {
        self.validate(
            slice.keeps("spec.driver", old).keeps("spec.pool.name", old).keeps("spec.nodeName", old),
            context,
        );
    }

    fn warn(&self, slice: Field, _: &Value) {
        let driver = slice.field("spec.driver");
        if driver.str().contains(char::is_uppercase) {
            driver.warn(&format!("driver names should be lowercase; {:?} contains uppercase characters", driver.str()));
        }
    }
}

/// Checks that exactly one of `ways` says where the devices are.
fn validate_placement(holder: Field, ways: &[&'static str]) {
    let mut chosen = Vec::new();
    for (name, way) in ways.iter().filter_map(|&name| Some((name, holder.child(name)?))) {
        match way.value {
            Value::Bool(false) => way.invalid("must be either unset or set to true"),
            Value::String(node) if node.is_empty() => way.invalid("must be either unset or set to a non-empty string"),
            _ => chosen.push(name),
        }
    }
    holder.optional("nodeName").unless_empty().dns_subdomain();
    holder.optional("nodeSelector").check(validate_node_selector);
    let quoted = |names: &[&str]| table::join(names.iter().map(|name| format!("`{name}`")), ", ");
    let rule = || format!("exactly one of {} is required", quoted(ways));
    match chosen.len() {
        0 => holder.missing(&rule()),
        1 => {}
        _ => holder.invalid_value(&quoted(&chosen), &format!("{}, but multiple fields are set", rule())),
    }
}
