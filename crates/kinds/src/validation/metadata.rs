//! The rules for `metadata`, and for labels, annotations and conditions wherever they appear.

use keelson_primitives::names::{self, Faults};
use keelson_primitives::{FieldErrors, JsonExt};
use serde_json::Value;

use super::{Field, Seen, Walk};

const ANNOTATIONS_MAX_BYTES: usize = 256 * 1024;
const STANDARD_FINALIZERS: [&str; 3] = ["kubernetes", "orphan", "foregroundDeletion"];

/// Checks the metadata of any object.
pub fn validate(meta: Field, namespaced: bool, name_format: fn(&str) -> Faults) {
    meta.optional("generateName").check(|prefix| validate_name_prefix(prefix, name_format));
    meta.field("name").require("name or generateName is required").format(name_format);
    if namespaced {
        meta.required("namespace").dns_label();
    } else {
        meta.optional("namespace").forbidden("not allowed on this type");
    }
    meta.optional("generation").non_negative();
    meta.optional("labels").check(validate_labels);
    meta.optional("annotations").check(validate_annotations);
    meta.optional("ownerReferences").check(validate_owners);
    meta.optional("finalizers").check(validate_finalizers);
    meta.each("managedFields").for_each(validate_managed_fields_entry);
}

/// Checks the metadata of a resource that is embedded in a custom one. Paths start inside the metadata.
pub fn validate_embedded(meta: &Value) -> FieldErrors {
    Walk::errors(meta, |meta| validate(meta, meta.has("namespace"), names::path_segment))
}

/// Checks what may not change in the metadata of any object.
pub fn validate_update(meta: Field, old: &Value) {
    if old.has("deletionTimestamp") {
        let known: Seen<_> = old.strings_at("finalizers").collect();
        let added: Vec<_> = meta.strings_at("finalizers").filter(|name| !known.contains(name)).collect();
        if !added.is_empty() {
            let rule = "no new finalizers can be added if the object is being deleted";
            meta.field("finalizers").forbidden(&format!("{rule}, found new finalizers {added:?}"));
        }
    }
    for path in ["name", "namespace", "uid", "creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"] {
        meta.keeps(path, old);
    }
}

/// Undoes changes to metadata, for the kinds whose `status` subresource may not make any.
pub fn keep_for_status(object: &mut Value, old: &Value) {
    for path in ["metadata.labels", "metadata.annotations", "metadata.finalizers", "metadata.ownerReferences"] {
        object.copy_from(old, path);
    }
}

/// Checks the beginning of a name, which may end in a dash.
pub fn validate_name_prefix(prefix: Field, format: fn(&str) -> Faults) {
    let text = prefix.str();
    let faults = match text.strip_suffix('-').filter(|stem| !stem.is_empty()) {
        // Upstream replaces the character before the dash too.
        Some(stem) => format(&format!("{}a", &stem[..stem.floor_char_boundary(stem.len() - 1)])),
        None => format(text),
    };
    faults.iter().for_each(|fault| prefix.invalid(fault));
}

/// Checks a map of labels. Faults are reported on the map.
pub fn validate_labels(labels: Field) {
    for (key, value) in labels.entries_at("") {
        labels.text_format(key, names::qualified_name).text_format(value.str_at(""), names::label_value);
    }
}

/// Checks a map of annotations, whose keys may have capitals anywhere.
pub fn validate_annotations(annotations: Field) {
    let mut bytes = 0;
    for (key, value) in annotations.entries_at("") {
        if !names::is_qualified_name(key) {
            annotations.text_format(key, |key| names::qualified_name(&key.to_lowercase()));
        }
        bytes += key.len() + value.str_at("").len();
    }
    annotations.when(bytes > ANNOTATIONS_MAX_BYTES).too_long(ANNOTATIONS_MAX_BYTES);
}

fn validate_owners(owners: Field) {
    let mut controller = None;
    for owner in owners.items() {
        // Upstream leaves the index out of these paths.
        let owner = owner.reported_at(owners);
        let api_version = owner.str_at("apiVersion");
        let version = api_version.split_once('/').map_or(api_version, |(_, version)| version);
        owner.field("apiVersion").must(!version.is_empty() && !version.contains('/'), "version must not be empty");
        for name in ["kind", "name", "uid"] {
            owner.field(name).must(!owner.str_at(name).is_empty(), "must not be empty");
        }
        let identity = (owner.str_at("kind"), owner.str_at("name"));
        owner.must((api_version, identity.0) != ("v1", "Event"), "/v1, Kind=Event is disallowed from being an owner");
        match controller {
            _ if !owner.bool_at("controller") => {}
            None => controller = Some(identity),
            Some((kind, name)) => owner.invalid(&format!(
                "Only one reference can have Controller set to true. Found \"true\" in references for {kind}/{name} \
                 and {}/{}",
                identity.0, identity.1
            )),
        }
    }
}

fn validate_finalizers(finalizers: Field) {
    for finalizer in finalizers.items() {
        finalizer.reported_at(finalizers).qualified_name();
    }
    let has = |wanted| finalizers.strings_at("").any(|name| name == wanted);
    finalizers.must(
        !(has("orphan") && has("foregroundDeletion")),
        "finalizer orphan and foregroundDeletion cannot be both set",
    );
}

/// Checks that each finalizer has a domain or is a standard one.
pub fn validate_finalizer_domains(meta: Field) {
    meta.each("finalizers").for_each(validate_finalizer_domain);
}

/// Checks that a finalizer has a domain or is a standard one.
pub fn validate_finalizer_domain(finalizer: Field) {
    let known = finalizer.str().contains('/') || STANDARD_FINALIZERS.contains(&finalizer.str());
    finalizer.must(known, "name is neither a standard finalizer name nor is it fully qualified");
}

fn validate_managed_fields_entry(entry: Field) {
    entry
        .field("operation")
        .must(matches!(entry.str_at("operation"), "Apply" | "Update"), "must be `Apply` or `Update`");
    entry.optional("fieldsType").must(entry.str_at("fieldsType") == "FieldsV1", "must be `FieldsV1`");
    let manager = entry.optional("manager").max_bytes(128);
    manager.must(!manager.str().contains(char::is_control), "must consist of printable characters");
    entry.optional("subresource").max_bytes(256);
}

/// Checks a list of `metav1.Condition`.
pub fn validate_conditions(conditions: Field) {
    let mut seen = Seen::new();
    for condition in conditions.items() {
        condition.field("type").qualified_name().unique(&mut seen);
        condition.field("status").one_of(&["False", "True", "Unknown"]);
        condition.optional("observedGeneration").non_negative();
        condition.required("lastTransitionTime");
        let reason = condition.required("reason").max_bytes(1024);
        let is_word = reason.str().starts_with(|first: char| first.is_ascii_alphabetic())
            && !reason.str().ends_with([',', ':'])
            && reason.str().chars().all(|letter| letter.is_ascii_alphanumeric() || "_,:".contains(letter));
        reason.must(
            is_word,
            "a condition reason must start with alphabetic character, optionally followed by a string of \
             alphanumeric characters or '_,:', and must end with an alphanumeric character or '_'",
        );
        condition.field("message").max_bytes(32 * 1024);
    }
}

/// Checks the name of a kind, which is a label but for its capitals.
pub fn validate_kind_name(kind: Field) {
    for fault in names::dns_1035_label(&kind.str().to_lowercase()) {
        kind.invalid(&format!("may have mixed case, but should otherwise match: {fault}"));
    }
}
