//! The rules of a kind that cannot be stated as data.

use keelson_primitives::{FeatureGates, JsonExt};
use serde_json::Value;

use crate::Field;

/// What a rule may know about a request besides its objects.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    /// The server's feature gates.
    pub gates: &'a FeatureGates,
    /// The subresource that is written; empty for the object itself.
    pub subresource: &'a str,
    /// The questions that only the server can answer.
    pub request: &'a dyn Request,
}

/// What the few rules that depend on more than the object may ask about a request.
pub trait Request: Sync {
    /// A label of the object's namespace.
    fn namespace_label(&self, key: &str) -> Option<String>;

    /// The node that the requester runs on, if it is a service account whose token says so.
    fn node(&self) -> Option<&str>;

    /// Checks that the requester has a further permission, and otherwise says why not.
    fn authorize(&self, permission: Permission) -> Result<(), String>;
}

/// A permission on the requested resource, for the request's own verb.
#[derive(Clone, Copy, Default)]
pub struct Permission<'a> {
    /// What comes before the verb, such as `arbitrary-node:`.
    pub verb_prefix: &'a str,
    /// The subresource, which need not be served.
    pub subresource: &'a str,
    /// The namespace; empty for all.
    pub namespace: &'a str,
    /// The name; empty for all.
    pub name: &'a str,
}

impl Context<'_> {
    /// Removes a field whose feature is off, unless the old object (`null` on create) already uses it.
    pub fn drop_gated(self, gate: &str, path: &str, object: &mut Value, old: &Value) {
        if object.has(path) && !old.has(path) && !self.gates.enabled(gate) {
            object.remove_at(path);
        }
    }
}

/// The rules of one kind.
///
/// Callers use the methods of [`Resource`](crate::Resource), which add what all kinds share: metadata rules, the
/// separation of spec and status, and the generation.
pub trait Strategy: Sync {
    /// Fills in unset fields. It runs again after admission, so it must be idempotent.
    fn default(&self, _object: &mut Value) {}

    /// Sets and clears what the server owns in a new object.
    fn prepare_create(&self, _object: &mut Value, _context: Context) {}

    /// Sets and clears what the server owns in a changed object, whichever subresource it came through.
    fn prepare_update(&self, _object: &mut Value, _old: &Value, _context: Context) {}

    /// Checks a new object, apart from the metadata rules that every kind has.
    fn validate(&self, object: Field, context: Context);

    /// Checks a change to the object itself.
    fn validate_update(&self, object: Field, _old: &Value, context: Context) {
        self.validate(object, context);
    }

    /// Checks a change through `status` or another subresource that carries the whole object.
    fn validate_subresource(&self, _object: Field, _old: &Value, _context: Context) {}

    /// Reports, with [`Field::warn`], what is allowed but probably a mistake. `old` is `null` on create.
    fn warn(&self, _object: Field, _old: &Value) {}

    /// As [`Strategy::warn`], for a write through `status`.
    fn warn_of_status(&self, _status: Field) {}

    /// Puts a valid object into the one form that is stored.
    fn canonicalize(&self, _object: &mut Value) {}

    /// The paths that a write through `subresource` cannot change, if they are not just the spec or the status.
    fn reset_fields(&self, _subresource: &str) -> Option<&'static [&'static str]> {
        None
    }

    /// The seconds that the object gets to end when it is deleted; `None` if the kind has no graceful deletion.
    fn grace_period_seconds(&self, _object: &Value, _requested: Option<i64>) -> Option<i64> {
        None
    }

    /// Why the object of this name may never be deleted.
    fn refuse_deletion(&self, _name: &str) -> Option<&'static str> {
        None
    }

    /// The `conditions` of the object's row in a table.
    fn row_conditions(&self, _object: &Value) -> Option<Value> {
        None
    }

    /// Converts the fields of an object to those of [`Resource::stored_as`](crate::Resource::stored_as).
    fn to_storage(&self, _object: &mut Value) {}

    /// The reverse of [`Strategy::to_storage`].
    fn to_served(&self, _object: &mut Value) {}
}
