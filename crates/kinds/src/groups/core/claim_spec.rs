//! The spec of a PersistentVolumeClaim, which an ephemeral volume of a pod holds too.

use keelson_primitives::{JsonExt, Quantity};
use serde_json::Value;

use crate::Field;
use crate::defaults::Defaults;
use crate::validation::selector::validate_label_selector;

/// How a volume or claim named its class before there was a field for it.
pub const CLASS_ANNOTATION: &str = "volume.beta.kubernetes.io/storage-class";

/// Warns if a volume or claim has an annotation that a field of its spec has replaced.
pub fn warn_of_annotation(object: Field, key: &'static str, since: &str, field: &str) {
    let annotation = object.field("metadata.annotations").key(key);
    annotation.when(!annotation.is_null()).warn(&format!("deprecated since {since}; use {field:?} attribute instead"));
}

/// Fills in the defaults of a claim's spec.
pub fn default(spec: &mut Value) {
    spec.or_set("volumeMode", "Filesystem").round_resources("resources.limits").round_resources("resources.requests");
}

/// Checks a claim's spec.
pub fn validate(spec: Field) {
    validate_access_modes(spec.field("accessModes").require("at least 1 access mode is required"));
    spec.optional("selector").check(validate_label_selector);
    let storage = spec.field("resources").key("storage").holding(spec.value.at("resources.requests.storage"));
    storage.require_set("").must(storage.quantity() > Quantity::ZERO, "must be greater than zero");
    spec.optional("storageClassName").unless_empty().dns_subdomain();
    spec.optional("volumeAttributesClassName").unless_empty().dns_subdomain();
    spec.optional("volumeMode").one_of(&["Block", "Filesystem"]);

    let source = spec.optional("dataSource").check(validate_data_source);
    let reference = spec.optional("dataSourceRef").check(validate_data_source);
    if reference.optional("namespace").unless_empty().dns_label().is_live() {
        spec.must(source.is_null(), "may not be specified when dataSourceRef.namespace is specified");
    } else if source.is_live() && reference.is_live() {
        let same = ["apiGroup", "kind", "name"].iter().all(|name| source.at(name) == reference.at(name));
        spec.must(same, "must match dataSourceRef");
    }
}

/// Checks a list of access modes. Faults are reported on the list.
pub fn validate_access_modes(modes: Field) {
    const EXCLUSIVE: &str = "ReadWriteOncePod";
    const MODES: &[&str] = &["ReadOnlyMany", "ReadWriteMany", "ReadWriteOnce", EXCLUSIVE];
    modes.items().for_each(|mode| _ = mode.reported_at(modes).one_of(MODES));
    let known = modes.strings_at("").filter(|mode| MODES.contains(mode));
    let mixed = known.clone().any(|mode| mode == EXCLUSIVE) && known.clone().any(|mode| mode != EXCLUSIVE);
    modes.when(mixed).forbidden("may not use ReadWriteOncePod with other access modes");
}

fn validate_data_source(source: Field) {
    source.required("name");
    source.required("kind");
    if !source.optional("apiGroup").unless_empty().dns_subdomain().is_live() {
        let rule = "must be 'PersistentVolumeClaim' when referencing the default apiGroup";
        source.must(source.str_at("kind") == "PersistentVolumeClaim", rule);
    }
}
