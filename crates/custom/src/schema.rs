//! The schema of one version of a custom resource, and what it does to objects.

use std::sync::OnceLock;

use keelson_primitives::{FieldErrorKind, FieldErrors, JsonExt};
use keelson_schema::{Catalog, Error, Report, Type, TypeId};
use serde_json::Value;

use crate::node::Node;
use crate::place::{Faults, Place};
use crate::prune::Nulls;
use crate::{MetadataCheck, ScalePaths, defaults, lists, prune, resources, rules, types, values};

/// A version's `openAPIV3Schema`. Each part of it is compiled when an object first needs it.
pub struct Schema {
    /// As text and without its prose, a schema that is never used takes little memory.
    source: Box<str>,
    root: OnceLock<Box<Node>>,
    types: OnceLock<(Catalog, TypeId)>,
}

/// The circumstances of one write.
#[derive(Clone, Copy)]
pub struct Write<'a> {
    /// The stored object, in the same version, if this is an update.
    pub old: Option<&'a Value>,
    /// Whether the write is to the `status` subresource.
    pub status_only: bool,
    pub scale: Option<ScalePaths<'a>>,
    pub check_metadata: MetadataCheck,
}

impl Schema {
    /// Takes a schema that passed the checks of a definition. In any other, malformed keywords count as absent.
    pub fn new(mut schema: Value) -> Schema {
        remove_prose(&mut schema);
        Schema { source: schema.to_string().into(), root: OnceLock::new(), types: OnceLock::new() }
    }

    /// The type for managed fields and server-side apply. It does not serve for normal form or defaults.
    pub fn ty(&self) -> Type<'_> {
        let (catalog, id) = self.types.get_or_init(|| types::build(self.root()));
        catalog.get(*id)
    }

    /// Prunes the body of a request, and brings its metadata and that of embedded resources into normal form.
    pub fn normalize(&self, object: &mut Value) -> Result<Report, Error> {
        self.coerce(object, Nulls::Drop).map(|unknown| Report { unknown })
    }

    /// As [`normalize`](Self::normalize), for the result of a server-side apply. Its nulls stay for validation to
    /// refuse, and what the type let through is pruned without a word.
    pub fn normalize_applied(&self, object: &mut Value) -> Result<(), Error> {
        self.coerce(object, Nulls::Keep).map(drop)
    }

    fn coerce(&self, object: &mut Value, nulls: Nulls) -> Result<Vec<String>, Error> {
        let (root, mut unknown) = (self.root(), Vec::new());
        resources::coerce_one(object, &Place::ROOT, &mut unknown)?;
        unknown.extend(prune::unknown_members(root, object, true));
        prune::settle(Some(root), object, nulls);
        resources::coerce(root, object, &mut unknown)?;
        Ok(unknown)
    }

    /// Fills in defaults.
    pub fn apply_defaults(&self, object: &mut Value) {
        if defaults::apply(self.root(), object) {
            // A default may put unknown fields into embedded metadata.
            resources::repair(self.root(), object);
        }
    }

    /// Whether any field has a default.
    pub fn has_defaults(&self) -> bool {
        self.root().holds.defaults
    }

    /// Prunes and defaults an object that was stored or converted, perhaps under another schema. Says whether that
    /// changed it.
    pub fn read(&self, object: &mut Value) -> bool {
        let root = self.root();
        let pruned = !prune::unknown_members(root, object, true).is_empty();
        pruned
            | prune::settle(Some(root), object, Nulls::Drop)
            | defaults::apply(root, object)
            | resources::repair(root, object)
    }

    /// Adds the faults of an object to `errors`, and returns warnings about those that an update is forgiven.
    ///
    /// The faults of the object's own type and metadata must be in `errors` already: some keep the rules from running.
    pub fn validate(&self, object: &Value, write: &Write, errors: &mut FieldErrors) -> Vec<String> {
        let (root, Write { old, status_only, .. }) = (self.root(), *write);
        if !status_only {
            errors.extend(values::validate(root, object, old, &Place::ROOT).0);
        } else if let Some((node, status)) = root.properties.get("status").zip(object.get("status")) {
            errors
                .extend(values::validate(node, status, old.and_then(|it| it.get("status")), &Place::Root("status")).0);
        }
        if let Some(scale) = write.scale {
            errors.extend(scale.validate(object, status_only).0);
        }
        if !status_only {
            let mut faults = Faults::default();
            resources::validate(root, object, &Place::ROOT, write.check_metadata, &mut faults);
            errors.extend(faults.0);
        }
        // An object that has duplicates anywhere may go on having them everywhere.
        let duplicates = lists::validate(root, object);
        if !duplicates.is_empty() && old.is_none_or(|old| lists::validate(root, old).is_empty()) {
            errors.extend(duplicates.0);
        }
        if root.holds.rules { apply_rules(root, object, old, errors) } else { Vec::new() }
    }

    fn root(&self) -> &Node {
        self.root.get_or_init(|| {
            let schema = keelson_schema::json::decode(self.source.as_bytes());
            // The text was written from a definition that this decoder had read.
            Box::new(Node::root(&schema.map(|schema| schema.value).unwrap_or_default()))
        })
    }
}

/// Rules count on types, required fields and bounds, so they do not run on an object that breaks those.
fn apply_rules(root: &Node, object: &Value, old: Option<&Value>, errors: &mut FieldErrors) -> Vec<String> {
    use FieldErrorKind::{NotSupported, Required, TooLong, TooMany, TypeInvalid};
    if errors.iter().any(|error| matches!(error.kind, NotSupported | Required | TooLong | TooMany | TypeInvalid)) {
        let detail = "some validation rules were not checked because the object was invalid; \
                      correct the existing errors to complete validation";
        errors.invalid("", Value::Null, detail);
        return Vec::new();
    }
    let (faults, forgiven) = rules::evaluate(root, object, old);
    errors.extend(faults.0);
    forgiven.0.iter().map(ToString::to_string).collect()
}

fn remove_prose(schema: &mut Value) {
    let Value::Object(keywords) = schema else { return };
    keywords.retain(|keyword, _| !matches!(keyword.as_str(), "description" | "example" | "externalDocs" | "title"));
    for keyword in ["items", "additionalProperties"] {
        schema.at_mut(keyword).into_iter().for_each(remove_prose);
    }
    if let Some(Value::Object(properties)) = schema.at_mut("properties") {
        properties.values_mut().for_each(remove_prose);
    }
}
