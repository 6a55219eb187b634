//! The `apiextensions.k8s.io` group: the CustomResourceDefinition object.
//!
//! Upstream validates an internal form that is shaped like `v1beta1`, so some faults are reported at paths such as
//! `spec.validation` that `v1` does not have.

mod schema;
mod spec;
#[cfg(test)]
mod tests;
mod versions;

use std::collections::BTreeSet;

use keelson_expressions::library::url_syntax::Url;
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::validation::webhook::default_service;
use crate::{Context, Field, Resource, Strategy, Subresource, table};

const APPROVAL: &str = "api-approved.kubernetes.io";
const STORED_VERSIONS: &str = "status.storedVersions";

pub const RESOURCES: &[Resource] = &[Resource {
    namespaced: false,
    short_names: &["crd", "crds"],
    categories: &["api-extensions"],
    subresources: &[Subresource::STATUS],
    returns_deleted_object: true,
    allow_unconditional_update: false,
    generation_tracks: &["spec"],
    qualified_finalizers: false,
    ..Resource::new(
        ("apiextensions.k8s.io", "v1"),
        "CustomResourceDefinition",
        "customresourcedefinitions",
        &Definition,
    )
}];

struct Definition;

impl Strategy for Definition {
    fn default(&self, definition: &mut Value) {
        let spec = definition.ensure("spec");
        let kind = spec.str_at("names.kind").to_owned();
        if !kind.is_empty() {
            spec.or_set_text("names.singular", &kind.to_lowercase())
                .or_set_text("names.listKind", &format!("{kind}List"));
        }
        spec.or_set("conversion", json!({"strategy": "None"}))
            .within("conversion.webhook.clientConfig", default_service);
        if definition.items_at(STORED_VERSIONS).is_empty() {
            record_storage_version(definition);
        }
    }

    fn prepare_create(&self, definition: &mut Value, _: Context) {
        record_storage_version(definition);
    }

    fn prepare_update(&self, definition: &mut Value, old: &Value, context: Context) {
        if context.subresource.is_empty() {
            record_storage_version(definition);
        }
        let is_tracked = old.has("status.observedGeneration")
            || old.items_at("status.conditions").iter().any(|condition| condition.has("observedGeneration"));
        if !is_tracked && !context.gates.enabled("CRDObservedGenerationTracking") {
            definition.remove_at("status.observedGeneration");
            definition.each("status.conditions", |condition| _ = condition.remove_at("observedGeneration"));
        }
    }

    fn validate(&self, definition: Field, _: Context) {
        let name = format!("{}.{}", definition.str_at("spec.names.plural"), definition.str_at("spec.group"));
        for given in [definition.optional("metadata.name"), definition.optional("metadata.generateName")] {
            given.must(given.str() == name, r#"must be spec.names.plural+"."+spec.group"#);
        }
        validate_definition(definition, &Value::Null);
    }

    fn validate_update(&self, definition: Field, old: &Value, _: Context) {
        validate_definition(definition.keeps("spec.group", old).keeps("spec.names.plural", old), old);
        // Only a definition that was refused its names can still be corrected.
        if table::condition(old, "Established").str_at("status") != "False" {
            definition.keeps("spec.scope", old).keeps("spec.names.kind", old);
            spec::validate_changed_ca_bundle(definition, old);
        }
    }

    fn validate_subresource(&self, definition: Field, _: &Value, _: Context) {
        spec::validate_names(definition.field("status.acceptedNames"));
    }

    fn warn(&self, definition: Field, old: &Value) {
        let known = unrecognized_formats(old);
        for format in unrecognized_formats(definition.value).into_iter().filter(|format| !known.contains(format)) {
            definition.warn(&format!("unrecognized format {format:?}"));
        }
    }

    fn canonicalize(&self, definition: &mut Value) {
        if definition.at("spec.conversion.webhook").entries_at("").all(|(_, value)| value.is_null()) {
            definition.remove_at("spec.conversion.webhook");
        }
    }
}

fn record_storage_version(definition: &mut Value) {
    let storage = definition.items_at("spec.versions").iter().find(|version| version.bool_at("storage"));
    if let Some(name) = storage.map(|version| version.at("name").clone())
        && !definition.items_at(STORED_VERSIONS).contains(&name)
    {
        definition.ensure_array(STORED_VERSIONS).push(name);
    }
}

fn unrecognized_formats(definition: &Value) -> BTreeSet<&str> {
    let roots = definition.items_at("spec.versions").iter().map(|version| version.at("schema.openAPIV3Schema"));
    roots.flat_map(schema::nodes).filter_map(schema::unrecognized_format).collect()
}

fn validate_definition(definition: Field, old: &Value) {
    spec::validate(definition.field("spec"), old.at("spec"));
    spec::validate_names(definition.field("status.acceptedNames"));
    validate_stored_versions(definition);
    validate_approval(definition, old);
}

fn validate_stored_versions(definition: Field) {
    let stored = definition.field(STORED_VERSIONS);
    if stored.is_empty() {
        return stored.invalid("must have at least one stored version");
    }
    let versions = definition.value.items_at("spec.versions");
    let mut recorded: BTreeSet<_> = stored.items().map(Field::str).collect();
    for name in versions.iter().filter(|version| version.bool_at("storage")).map(|version| version.str_at("name")) {
        stored.when(!recorded.remove(name)).invalid_value(name, &format!("must have the storage version {name}"));
    }
    let declared: Seen<_> = versions.iter().map(|version| version.str_at("name")).collect();
    for name in stored.items() {
        let rule = "missing from spec.versions; it was previously a storage version, and must remain until its \
            objects are migrated and it is removed from status.storedVersions";
        name.must(declared.contains(name.str()), rule);
    }
}

/// The groups of the Kubernetes project need a link to their review, or an admission that there was none.
fn validate_approval(definition: Field, old: &Value) {
    let group = format!(".{}", definition.str_at("spec.group"));
    let verdict = |object: &Value| {
        let text = object.annotation(APPROVAL).filter(|text| !text.is_empty())?;
        let is_link = Url::parse(text).is_ok_and(|url| !url.scheme.is_empty() && !url.hostname_and_port().0.is_empty());
        Some(is_link || text.starts_with("unapproved"))
    };
    let is_protected = group.ends_with(".k8s.io") || group.ends_with(".kubernetes.io");
    let is_unchanged = !old.is_null() && verdict(old) == verdict(definition.value);
    let annotation = definition.field("metadata.annotations").key(APPROVAL).when(is_protected && !is_unchanged);
    let rule = format!("protected groups must have approval annotation {APPROVAL:?}");
    match verdict(definition.value) {
        None => annotation.missing(&rule),
        Some(false) => {
            annotation.invalid(&format!("{rule} with either a URL or a reason starting with \"unapproved\""))
        }
        Some(true) => {}
    }
}
