//! What a write to a custom resource may change, and whether the result is valid.

use keelson_custom::{ScalePaths, Write};
use keelson_primitives::{JsonExt, Status};
use keelson_store::Op;
use serde_json::Value;

use super::{Custom, DEFINITIONS};
use crate::call::Call;

impl Custom {
    pub fn prepare_create(&self, object: &mut Value) {
        if self.version().has_status {
            object.remove_at("status");
        }
        object.set_at("metadata.generation", 1);
    }

    /// Undoes changes that this subresource may not make. Any other change outside the metadata is a new generation.
    pub fn prepare_update(&self, object: &mut Value, old: &Value, subresource: &str) {
        if subresource == "status" {
            let sent = std::mem::replace(object, old.clone());
            copy_status(object, &sent);
            return object.copy_from(&sent, "metadata.managedFields");
        }
        if self.version().has_status {
            copy_status(object, old);
        }
        let differs = |one: &Value, other: &Value| {
            one.entries_at("").any(|(key, value)| key != "metadata" && other.get(key) != Some(value))
        };
        let step = i64::from(differs(object, old) || differs(old, object));
        object.set_at("metadata.generation", old.int_at("metadata.generation").saturating_add(step));
    }

    /// Checks a prepared object, and warns of what is probably a mistake.
    pub fn validate(&self, call: &Call<'_>, object: &Value, old: Option<&Value>) -> Result<(), Status> {
        let resource = &call.served.resource;
        let mut errors = resource.metadata_errors(object, old);
        if object.str_at("kind") != resource.kind {
            errors.invalid("kind", object.str_at("kind"), format!("must be {}", resource.kind));
            return Err(Status::invalid(
                &format!("{}.{}", object.str_at("kind"), resource.group),
                object.name(),
                errors,
            ));
        }
        let write = Write {
            old,
            status_only: call.target.subresource == "status",
            scale: self.version().scale.as_ref().map(|paths| ScalePaths {
                spec_replicas: &paths.spec_replicas,
                status_replicas: &paths.status_replicas,
                label_selector: &paths.label_selector,
            }),
            check_metadata: keelson_kinds::validation::metadata::validate_embedded,
        };
        call.warn(self.schema().validate(object, &write, &mut errors));
        errors.into_result().map_err(|errors| Status::invalid(&resource.qualified_kind(), object.name(), errors))?;
        call.warn(finalizer_warnings(object, old.unwrap_or(&Value::Null)));
        Ok(())
    }

    /// Refuses a new object if the definition is being deleted. With the returned check in its commit, none slips in later.
    pub fn admit_new(&self, call: &Call<'_>, name: &str) -> Result<Op, Status> {
        let (definitions, source) = (&call.server.registry.builtin(DEFINITIONS).collection, &self.definition.source);
        let current = definitions.get("", source.name()).filter(|current| current.uid() == source.uid());
        let current = current.ok_or_else(Status::no_such_path)?;
        if current.is_terminating() {
            let why = "create not allowed while custom resource definition is terminating";
            return Err(Status::forbidden(&call.served.name, name, why));
        }
        Ok(definitions.check(&current))
    }
}

/// Keeps an explicit `null`, which a nullable status may be.
fn copy_status(object: &mut Value, from: &Value) {
    let members = object.ensure_object("");
    match from.get("status") {
        Some(status) => members.insert("status".into(), status.clone()),
        None => members.remove("status"),
    };
}

fn finalizer_warnings(object: &Value, old: &Value) -> Vec<String> {
    const FINALIZERS: &str = "metadata.finalizers";
    let is_unqualified =
        |name: &&str| !name.contains('/') && !["kubernetes", "orphan", "foregroundDeletion"].contains(name);
    let known: std::collections::HashSet<_> = old.strings_at(FINALIZERS).collect();
    let warning = |name: &str| {
        let path = if name.contains('.') { " including a path (/)" } else { "" };
        let why = "to avoid accidental conflicts with other finalizer writers";
        format!("{FINALIZERS}: {name:?}: prefer a domain-qualified finalizer name{path} {why}")
    };
    object.strings_at(FINALIZERS).filter(is_unqualified).filter(|name| !known.contains(name)).map(warning).collect()
}
