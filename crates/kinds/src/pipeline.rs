//! The steps of a write, in the order the API server takes them: default, prepare, validate, warn, canonicalize.

use keelson_primitives::{FieldErrors, JsonExt, Status, names};
use keelson_schema::Catalog;
use serde_json::{Value, json};

use crate::validation::{Walk, means_the_same, metadata, tags};
use crate::{Context, Field, Resource};

impl Resource {
    /// Fills in every default of the kind.
    pub fn default(&self, object: &mut Value) {
        self.strategy.default(object);
    }

    /// Sets and clears what the server owns in a new object.
    pub fn prepare_create(&self, object: &mut Value, context: Context) {
        if self.has_status() && !self.keeps_status_on_create {
            object.set_at("status", self.empty_status());
        }
        if !self.generation_tracks.is_empty() {
            object.set_at("metadata.generation", 1);
        }
        self.strategy.prepare_create(object, context);
    }

    /// Undoes changes that this subresource may not make, and raises the generation if the spec changed.
    pub fn prepare_update(&self, object: &mut Value, old: &Value, context: Context) {
        let writes_status = context.subresource == "status";
        if writes_status {
            object.copy_from(old, "spec");
        } else if self.has_status() && context.subresource.is_empty() {
            object.copy_from(old, "status");
        }
        object.copy_from(old, "metadata.generation");
        self.strategy.prepare_update(object, old, context);
        if !writes_status && self.generation_tracks.iter().any(|path| !means_the_same(object.at(path), old.at(path))) {
            object.set_at("metadata.generation", old.int_at("metadata.generation").saturating_add(1));
        }
    }

    /// Checks a prepared new object.
    pub fn validate_create(&self, object: &Value, context: Context) -> Result<(), Status> {
        let errors = Walk::errors(object, |root| {
            self.validate_metadata(root, None);
            self.strategy.validate(root, context);
        });
        self.verdict(object, None, context, errors)
    }

    /// Checks a prepared change.
    pub fn validate_update(&self, object: &Value, old: &Value, context: Context) -> Result<(), Status> {
        let rules = |root: Field| {
            self.validate_metadata(root, Some(old));
            match context.subresource {
                "" | "scale" => self.strategy.validate_update(root, old, context),
                _ => self.strategy.validate_subresource(root, old, context),
            }
        };
        let old_rules = |root: Field| {
            self.strategy.validate(root, context);
            if context.subresource == "status" {
                self.strategy.validate_subresource(root, &Value::Null, context);
            }
        };
        self.verdict(object, Some(old), context, Walk::ratcheted_errors((object, rules), (old, old_rules)))
    }

    /// The faults in the metadata alone. `old` is `None` on create.
    pub fn metadata_errors(&self, object: &Value, old: Option<&Value>) -> FieldErrors {
        Walk::errors(object, |root| self.validate_metadata(root, old))
    }

    fn validate_metadata(&self, root: Field, old: Option<&Value>) {
        let meta = root.field("metadata");
        metadata::validate(meta, self.namespaced, if old.is_some() { names::path_segment } else { self.name_format });
        if let Some(old) = old {
            metadata::validate_update(meta, old.at("metadata"));
        }
        meta.when(self.qualified_finalizers).check(metadata::validate_finalizer_domains);
    }

    /// The warnings for a valid object.
    pub fn warnings(&self, object: &Value, old: Option<&Value>, context: Context) -> Vec<String> {
        Walk::warnings(object, |root| match context.subresource {
            "" => self.strategy.warn(root, old.unwrap_or(&Value::Null)),
            "status" => self.strategy.warn_of_status(root.field("status")),
            _ => {}
        })
    }

    /// Puts a valid object into the one form that is stored.
    pub fn canonicalize(&self, object: &mut Value) {
        self.strategy.canonicalize(object);
    }

    /// The dotted paths that a write through `subresource` cannot change, and so must not come to manage.
    pub fn reset_fields(&self, subresource: &str) -> &'static [&'static str] {
        self.strategy.reset_fields(subresource).unwrap_or(match subresource {
            "status" => &["spec"],
            _ if self.has_status() => &["status"],
            _ => &[],
        })
    }

    fn has_status(&self) -> bool {
        self.subresource("status").is_some()
    }

    /// The status as Go writes its zero value.
    fn empty_status(&self) -> Value {
        let mut status = json!({});
        if let Some(field) =
            Catalog::builtin().kind(self.group, self.version, self.kind).and_then(|ty| ty.field("status"))
        {
            keelson_schema::normalize(field.ty(), &mut status).expect("an empty object fits every struct");
        }
        status
    }

    /// Adds what the catalog's tags find to the errors of the hand-written rules.
    fn verdict(
        &self,
        object: &Value,
        old: Option<&Value>,
        context: Context,
        mut errors: FieldErrors,
    ) -> Result<(), Status> {
        tags::validate(self, (object, old), context.gates, &mut errors);
        errors.into_result().map_err(|errors| Status::invalid(&self.qualified_kind(), object.name(), errors))
    }
}
