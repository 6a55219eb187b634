//! PersistentVolume.

use keelson_primitives::{JsonExt, Quantity, time};
use serde_json::Value;

use super::{claim_spec, pod, volume_spec};
use crate::defaults::Defaults;
use crate::validation::selector::validate_node_selector;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const PHASE_TIME: &str = "status.lastPhaseTransitionTime";

/// Node labels that were renamed. A volume's affinity may follow the renaming.
const RENAMED_LABELS: [(&str, &str); 5] = [
    ("failure-domain.beta.kubernetes.io/zone", "topology.kubernetes.io/zone"),
    ("failure-domain.beta.kubernetes.io/region", "topology.kubernetes.io/region"),
    ("beta.kubernetes.io/instance-type", "node.kubernetes.io/instance-type"),
    ("beta.kubernetes.io/arch", "kubernetes.io/arch"),
    ("beta.kubernetes.io/os", "kubernetes.io/os"),
];

const RETIRED_SOURCES: [(&str, &str); 6] = [
    ("cephfs", "deprecated in v1.28, non-functional in v1.31+"),
    ("photonPersistentDisk", "deprecated in v1.11, non-functional in v1.16+"),
    ("scaleIO", "deprecated in v1.16, non-functional in v1.22+"),
    ("storageos", "deprecated in v1.22, non-functional in v1.25+"),
    ("glusterfs", "deprecated in v1.25, non-functional in v1.26+"),
    ("rbd", "deprecated in v1.28, non-functional in v1.31+"),
];

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    short_names: &["pv"],
    subresources: &[Subresource::STATUS],
    returns_deleted_object: true,
    columns: &[
        Column::NAME,
        Column::string_or("Capacity", "The size of the volume.", "spec.capacity.storage", "0"),
        Column::text("Access Modes", "How it can be mounted.", |volume| access_modes(volume.at("spec"))),
        Column::string("Reclaim Policy", "What happens when it is released.", "spec.persistentVolumeReclaimPolicy"),
        PHASE,
        Column::text("Claim", "The claim that it is bound to.", |volume| {
            let claim = volume.opt_at("spec.claimRef");
            claim.map(|claim| format!("{}/{}", claim.str_at("namespace"), claim.str_at("name"))).unwrap_or_default()
        }),
        STORAGE_CLASS,
        ATTRIBUTES_CLASS,
        Column::string("Reason", "Why it failed.", "status.reason"),
        Column::AGE,
        VOLUME_MODE,
    ],
    ..Resource::new(super::V1, "PersistentVolume", "persistentvolumes", &PersistentVolume)
};

/// The phase of a volume or claim.
pub const PHASE: Column = Column::text("Status", "Whether it is bound.", |object| {
    (if object.has("metadata.deletionTimestamp") { "Terminating" } else { object.str_at("status.phase") }).to_owned()
});
/// The class of a volume or claim.
pub const STORAGE_CLASS: Column = Column::text("StorageClass", "Its storage class.", |object| {
    object.annotation(claim_spec::CLASS_ANNOTATION).unwrap_or(object.str_at("spec.storageClassName")).to_owned()
});
/// The attributes class of a volume or claim.
pub const ATTRIBUTES_CLASS: Column = Column::text("VolumeAttributesClass", "Its attributes class.", |object| {
    object.at("spec.volumeAttributesClassName").as_str().unwrap_or("<unset>").to_owned()
});
/// The mode of a volume or claim.
pub const VOLUME_MODE: Column =
    Column::string_or("VolumeMode", "A file system or a block device.", "spec.volumeMode", "<unset>").wide();

/// The abbreviated `accessModes` of a spec or status.
pub fn access_modes(holder: &Value) -> String {
    let all =
        [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];
    let listed = all.into_iter().filter(|(mode, _)| holder.strings_at("accessModes").any(|listed| listed == *mode));
    table::join(listed.map(|(_, short)| short), ",")
}

struct PersistentVolume;

impl Strategy for PersistentVolume {
    fn default(&self, volume: &mut Value) {
        volume.or_set_text("status.phase", "Pending");
        let spec = volume.ensure("spec");
        spec.or_set_text("persistentVolumeReclaimPolicy", "Retain").or_set("volumeMode", "Filesystem");
        pod::default_volume(spec.round_resources("capacity"));
    }

    fn prepare_create(&self, volume: &mut Value, _: Context) {
        volume.set_at("status.phase", "Pending");
        volume.set_at(PHASE_TIME, time::now());
    }

    fn prepare_update(&self, volume: &mut Value, old: &Value, _: Context) {
        if !volume.has(PHASE_TIME) {
            volume.copy_from(old, PHASE_TIME);
        }
        if volume.at("status.phase") != old.at("status.phase") && volume.at(PHASE_TIME) == old.at(PHASE_TIME) {
            volume.set_at(PHASE_TIME, time::now());
        }
    }

    fn validate(&self, volume: Field, _: Context) {
        validate_spec(volume);
    }

    fn validate_update(&self, volume: Field, old: &Value, context: Context) {
        validate_spec(volume);
        let (spec, old) = (volume.field("spec"), old.at("spec"));
        let source = spec.field("persistentvolumesource").when(!keeps_source(&spec, old));
        source.forbidden("spec.persistentvolumesource is immutable after creation");
        spec.field("volumeMode").rooted_at("volumeMode").immutable(old.at("volumeMode"));
        if old.has("nodeAffinity") && !context.gates.enabled("MutablePVNodeAffinity") {
            let affinity = spec.field("nodeAffinity").rooted_at("nodeAffinity");
            let rule = "field is immutable, except for updating from beta label to GA";
            affinity.must(keeps_affinity(&affinity, old.at("nodeAffinity")), rule);
        }
        let class = spec.field("volumeAttributesClassName");
        let removed = class.is_null() && old.has("volumeAttributesClassName");
        class.when(removed).forbidden("update from non-nil value to nil is forbidden");
    }

    fn warn(&self, volume: Field, _: &Value) {
        claim_spec::warn_of_annotation(volume, claim_spec::CLASS_ANNOTATION, "v1.8", "storageClassName");
        claim_spec::warn_of_annotation(volume, "volume.beta.kubernetes.io/mount-options", "v1.31", "mountOptions");
        let spec = volume.field("spec");
        let policy = spec.field("persistentVolumeReclaimPolicy");
        policy
            .when(policy.str() == "Recycle")
            .warn("The Recycle reclaim policy is deprecated. Use dynamic provisioning instead.");
        for term in spec.each("nodeAffinity.required.nodeSelectorTerms") {
            term.each("matchExpressions").for_each(|expression| pod::warn_of_node_label(expression.field("key")));
        }
        RETIRED_SOURCES.into_iter().for_each(|(source, history)| spec.optional(source).warn(history));
    }
}

fn validate_spec(volume: Field) {
    let spec = volume.field("spec");
    volume_spec::validate(spec, volume.value.name());
    let capacity = spec.field("capacity");
    capacity.require("");
    capacity.when(capacity.len() != 1 || !capacity.has("storage")).not_supported(&["storage"]);
    for (_, amount) in capacity.entries() {
        amount.must(amount.quantity() > Quantity::ZERO, "must be greater than zero");
    }
    spec.optional("persistentVolumeReclaimPolicy").one_of(&["Delete", "Recycle", "Retain"]);
    let affinity = spec.optional("nodeAffinity").field("required");
    affinity.require_set("must specify required node constraints").check(validate_node_selector);
    spec.optional("storageClassName").dns_subdomain();
    spec.optional("volumeMode").one_of(&["Block", "Filesystem"]);
}

/// A CSI volume may gain the secret for expansion, and nothing else about a source may change.
fn keeps_source(spec: &Value, old: &Value) -> bool {
    const SECRET: &str = "csi.controllerExpandSecretRef";
    let mut spec = spec.clone();
    if !old.has(SECRET) {
        spec.remove_at(SECRET);
    }
    volume_spec::SOURCES.iter().all(|source| spec.at(source) == old.at(source))
}

fn keeps_affinity(affinity: &Value, old: &Value) -> bool {
    const TERMS: &str = "required.nodeSelectorTerms";
    let mut renamed = old.clone();
    for (term, new_term) in renamed.items_at_mut(TERMS).iter_mut().zip(affinity.items_at(TERMS)) {
        for (was, now) in term.items_at_mut("matchExpressions").iter_mut().zip(new_term.items_at("matchExpressions")) {
            // A missing key is reported as invalid, and not also as a change.
            if now.str_at("key").is_empty() || RENAMED_LABELS.contains(&(was.str_at("key"), now.str_at("key"))) {
                was.copy_from(now, "key");
            }
        }
    }
    renamed == *affinity
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update, warnings, with};
    use serde_json::json;

    fn example() -> Value {
        let source = json!({"driver": "disk.example.com", "volumeHandle": "1"});
        json!({"spec": {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"], "csi": source}})
    }

    fn affinity(key: &str) -> Value {
        json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "Exists"}]}]}})
    }

    #[test]
    fn creation_rules() {
        #[rustfmt::skip]
        check_creates(&RESOURCE, example(), &[
            ("/spec/capacity",         json!(null),              &["spec.capacity NotSupported", "spec.capacity Required"]),
            ("/spec/capacity/storage", json!("0"),               &["spec.capacity[storage] Invalid"]),
            ("/spec/csi",              json!(null),              &["spec Required"]),
            ("/spec/hostPath",         json!({"path": "/a/.."}), &["spec.csi Forbidden", "spec.hostPath.path Invalid"]),
            ("/spec/local",            json!({"path": "/a"}),    &["spec.csi Forbidden", "spec.nodeAffinity Required"]),
            ("/spec/nodeAffinity",     json!({}),                &["spec.nodeAffinity.required Required"]),
            ("/spec/csi/nodePublishSecretRef", json!({"name": "a"}), &["spec.csi.nodePublishSecretRef.namespace Required"]),
        ]);
        let recycled = with(&example(), "/spec/persistentVolumeReclaimPolicy", json!("Recycle"));
        assert!(warnings(&RESOURCE, recycled)[0].contains("Recycle reclaim policy is deprecated"));
    }

    #[test]
    fn update_rules() {
        let stored = create(&RESOURCE, with(&example(), "/spec/nodeAffinity", affinity("beta.kubernetes.io/os")));
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/csi/volumeHandle", json!("2"),                   &["spec.persistentvolumesource Forbidden"]),
            ("/spec/volumeMode",       json!("Block"),               &["volumeMode Invalid"]),
            ("/spec/nodeAffinity",     affinity("kubernetes.io/os"), &[]),
            ("/spec/nodeAffinity",     affinity("other"),            &["nodeAffinity Invalid"]),
            ("/spec/csi/controllerExpandSecretRef", json!({"name": "a", "namespace": "b"}), &[]),
        ]);
        assert_eq!(row(&RESOURCE, &stored), "a|1Gi|RWO|Retain|Pending|||<unset>||5m|Filesystem");
    }

    #[test]
    fn a_missing_key_is_not_a_change_of_affinity() {
        assert!(keeps_affinity(&affinity(""), &affinity("one")) && !keeps_affinity(&affinity("two"), &affinity("one")));
    }

    #[test]
    fn a_gate_makes_the_affinity_mutable() {
        let stored = create(&RESOURCE, with(&example(), "/spec/nodeAffinity", affinity("one")));
        let context = Context {
            gates: &"MutablePVNodeAffinity=true".parse().unwrap(),
            subresource: "",
            request: &crate::testing::Administrator,
        };
        let moved = with(&stored, "/spec/nodeAffinity", affinity("other"));
        assert!(RESOURCE.validate_update(&moved, &stored, context).is_ok());
    }

    #[test]
    fn only_a_new_phase_is_timed() {
        let then = json!("2020-01-01T00:00:00Z");
        let stored = with(&create(&RESOURCE, example()), "/status/lastPhaseTransitionTime", then.clone());
        let timed = |phase| update(&RESOURCE, &stored, "status", "/status", json!({"phase": phase}));
        assert_eq!(timed("Pending").at(PHASE_TIME), &then);
        assert!(timed("Bound").str_at(PHASE_TIME) > then.str_at(""));
    }
}
