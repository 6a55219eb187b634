//! PersistentVolumeClaim.

use keelson_primitives::{JsonExt, Quantity, names};
use serde_json::Value;

use super::claim_spec::{self, CLASS_ANNOTATION};
use super::persistent_volume::{ATTRIBUTES_CLASS, PHASE, STORAGE_CLASS, VOLUME_MODE, access_modes};
use super::resource_list;
use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const SIZE: &str = "resources.requests.storage";
const RESIZE_STATES: &[&str] = &[
    "ControllerResizeInProgress",
    "ControllerResizeInfeasible",
    "NodeResizeInProgress",
    "NodeResizeInfeasible",
    "NodeResizePending",
];

pub const RESOURCE: Resource = Resource {
    short_names: &["pvc"],
    subresources: &[Subresource::STATUS],
    returns_deleted_object: true,
    columns: &[
        Column::NAME,
        PHASE,
        Column::string("Volume", "The volume that it is bound to.", "spec.volumeName"),
        Column::text("Capacity", "The size of that volume.", |claim| {
            if claim.has("spec.volumeName") {
                table::or(claim.str_at("status.capacity.storage"), "0")
            } else {
                String::new()
            }
        }),
        Column::text("Access Modes", "How that volume can be mounted.", |claim| {
            if claim.has("spec.volumeName") { access_modes(claim.at("status")) } else { String::new() }
        }),
        STORAGE_CLASS,
        ATTRIBUTES_CLASS,
        Column::AGE,
        VOLUME_MODE,
    ],
    ..Resource::new(super::V1, "PersistentVolumeClaim", "persistentvolumeclaims", &Claim)
};

struct Claim;

impl Strategy for Claim {
    fn default(&self, claim: &mut Value) {
        claim_spec::default(claim.ensure("spec"));
        let status = claim.ensure("status").or_set_text("phase", "Pending");
        status.round_resources("capacity").round_resources("allocatedResources");
    }

    fn prepare_create(&self, claim: &mut Value, context: Context) {
        claim.set_at("status.phase", "Pending");
        settle_data_sources(claim.ensure("spec"), &Value::Null, context);
    }

    fn prepare_update(&self, claim: &mut Value, old: &Value, context: Context) {
        if context.subresource.is_empty() {
            settle_data_sources(claim.ensure("spec"), old.at("spec"), context);
        }
    }

    fn validate(&self, claim: Field, _: Context) {
        claim_spec::validate(claim.field("spec"));
    }

    fn validate_update(&self, claim: Field, old: &Value, _: Context) {
        let (spec, old_spec) = (claim.field("spec"), old.at("spec"));
        spec.if_changed(old_spec).check(claim_spec::validate);
        let (annotated, was_annotated) = (claim.annotation(CLASS_ANNOTATION), old.annotation(CLASS_ANNOTATION));
        let class = spec.value.at("storageClassName").as_str();
        let gains_class = !old_spec.has("storageClassName") && was_annotated.is_none_or(|was| class == Some(was));
        let replaces_annotation = gains_class && annotated.is_none();
        if !replaces_annotation && annotated.unwrap_or_default() != was_annotated.unwrap_or_default() {
            let annotation = claim.field("metadata.annotations").member(CLASS_ANNOTATION);
            annotation.invalid("field is immutable");
        }

        let size = |spec: &Value| Quantity::from_json(spec.at(SIZE)).unwrap_or_default();
        let is_bound = claim.str_at("status.phase") == "Bound";
        let may_change = [
            ("volumeName", !old_spec.has("volumeName")),
            ("storageClassName", gains_class),
            (SIZE, spec.has("resources.requests") && (is_bound || size(&spec) == size(old_spec))),
            ("volumeAttributesClassName", is_bound),
        ];
        let mut rest = spec.value.clone();
        may_change.into_iter().filter(|(_, may)| *may).for_each(|(path, _)| rest.copy_from(old_spec, path));
        spec.when(rest != *old_spec).forbidden(
            "spec is immutable after creation except resources.requests and volumeAttributesClassName for bound claims",
        );

        // A request may be lowered to recover from a failed expansion, but a volume never shrinks.
        let capacity = resource_list::amount(old, "status.capacity", "storage").unwrap_or_default();
        let shrinks = size(&spec) < size(old_spec) && size(&spec) <= capacity;
        spec.field(SIZE).when(shrinks).forbidden("field can not be less than status.capacity");
        spec.field("volumeMode").rooted_at("volumeMode").immutable(old_spec.at("volumeMode"));
        let attributes = spec.field("volumeAttributesClassName").if_changed(old_spec.at("volumeAttributesClassName"));
        if attributes.is_empty() && old.has("status.currentVolumeAttributesClassName") {
            let to = if attributes.is_null() { "nil" } else { "empty string" };
            attributes.forbidden(&format!(
                "update to {to} is forbidden when status.currentVolumeAttributesClassName is not nil"
            ));
        }
    }

    fn validate_subresource(&self, claim: Field, _: &Value, _: Context) {
        let status = claim.field("status");
        status.field("capacity").entries().for_each(|(_, amount)| _ = amount.non_negative_quantity());
        let states = status.field("allocatedResourceStatuses");
        for (name, state) in states.entries() {
            validate_resource_name(name, states);
            state.reported_at(states).one_of(RESIZE_STATES);
        }
        let allocated = status.field("allocatedResources");
        for (name, amount) in allocated.entries() {
            amount.when(allocated.passes(|list| validate_resource_name(name, list))).non_negative_quantity();
        }
    }

    fn warn(&self, claim: Field, _: &Value) {
        claim_spec::warn_of_annotation(claim, CLASS_ANNOTATION, "v1.8", "storageClassName");
        for list in ["spec.resources.requests", "spec.resources.limits"] {
            let size = claim.field(list).key("storage");
            if size.quantity().milli_value() % 1000 != 0 {
                size.warn(&format!("fractional byte value {:?} is invalid, must be an integer", size.str()));
            }
        }
    }
}

fn validate_resource_name(name: &str, list: Field) {
    if list.passes(|list| _ = list.text_format(name, names::qualified_name)) && resource_list::is_native(name) {
        list.holding(&name.into()).one_of(&["storage"]);
    }
}

/// Drops sources that old servers ignored, and copies `dataSource` or `dataSourceRef` to the other.
fn settle_data_sources(spec: &mut Value, old: &Value, context: Context) {
    const SOURCE: &str = "dataSource";
    const REFERENCE: &str = "dataSourceRef";
    let crosses_namespaces = !spec.str_at("dataSourceRef.namespace").is_empty();
    if crosses_namespaces {
        context.drop_gated("CrossNamespaceVolumeDataSource", REFERENCE, spec, old);
    }
    match (spec.opt_at(SOURCE).cloned(), spec.opt_at(REFERENCE).cloned()) {
        (Some(source), None) => {
            let kind = (source.str_at("apiGroup"), source.str_at("kind"));
            let known = matches!(kind, ("", "PersistentVolumeClaim") | ("snapshot.storage.k8s.io", "VolumeSnapshot"));
            if known || old.has(SOURCE) || old.has(REFERENCE) {
                spec.set_at(REFERENCE, source);
            } else {
                spec.remove_at(SOURCE);
            }
        }
        (None, Some(mut reference)) if !crosses_namespaces => {
            reference.remove_at("namespace");
            spec.set_at(SOURCE, reference);
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_updates, create, row, update, with};
    use serde_json::json;

    fn example() -> Value {
        json!({"spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "2Gi"}}}})
    }

    #[test]
    fn only_a_bound_claim_is_resized() {
        let pending = create(&RESOURCE, example());
        #[rustfmt::skip]
        check_updates(&RESOURCE, &pending, "", &[
            ("/spec/resources/requests/storage", json!("3Gi"),        &["spec Forbidden"]),
            ("/spec/resources/requests/storage", json!("2147483648"), &[]),
            ("/spec/storageClassName",           json!("fast"),       &[]),
            ("/spec/volumeMode",                 json!("Block"),      &["spec Forbidden", "volumeMode Invalid"]),
        ]);
        let status = json!({"phase": "Bound", "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]});
        let bound = update(&RESOURCE, &pending, "", "/spec/volumeName", json!("v"));
        let bound = update(&RESOURCE, &bound, "status", "/status", status);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &bound, "", &[
            ("/spec/resources/requests/storage", json!("1500Mi"), &[]),
            ("/spec/resources/requests/storage", json!("1Gi"),    &["spec.resources.requests.storage Forbidden"]),
            ("/spec/volumeName",                 json!("other"),  &["spec Forbidden"]),
        ]);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &bound, "status", &[
            ("/status/allocatedResources",        json!({"cpu": "1"}),      &["status.allocatedResources NotSupported"]),
            ("/status/allocatedResourceStatuses", json!({"storage": "No"}), &["status.allocatedResourceStatuses NotSupported"]),
        ]);
        assert_eq!(row(&RESOURCE, &bound), "a|Bound|v|1Gi|RWO||<unset>|5m|Filesystem");
    }

    #[test]
    fn data_sources_mirror_each_other() {
        let sources = |field, source: &Value| {
            let claim = create(&RESOURCE, with(&example(), field, source.clone()));
            (claim.has("spec.dataSource"), claim.has("spec.dataSourceRef"))
        };
        let custom = json!({"apiGroup": "example.com", "kind": "Seed", "name": "s"});
        assert_eq!(sources("/spec/dataSource", &json!({"kind": "PersistentVolumeClaim", "name": "c"})), (true, true));
        assert_eq!(sources("/spec/dataSource", &custom), (false, false));
        assert_eq!(sources("/spec/dataSourceRef", &custom), (true, true));
        assert_eq!(sources("/spec/dataSourceRef", &with(&custom, "/namespace", json!("n"))), (false, false));
    }
}
