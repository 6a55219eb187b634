//! Where a walk is in an object, and the faults that it has found.

use keelson_primitives::{FieldError, FieldErrorKind, FieldPath};
use serde_json::Value;

/// More would only make the answer larger than the request.
const MAX_FAULTS: usize = 1_000;

/// A path that lives on the stack, and is spelled out only when something is reported.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    Root(&'a str),
    /// Spelled `parent.name`.
    Field(&'a Place<'a>, &'a str),
    /// Spelled `parent[key]`.
    Key(&'a Place<'a>, &'a str),
    Index(&'a Place<'a>, usize),
}

impl Place<'_> {
    pub const ROOT: Place<'static> = Place::Root("");

    pub fn path(&self) -> FieldPath {
        match self {
            Place::Root(path) => FieldPath::new(*path),
            Place::Field(parent, name) => parent.path().field(name),
            Place::Key(parent, key) => parent.path().key(key),
            Place::Index(parent, index) => parent.path().index(*index),
        }
    }
}

/// The first faults of an object.
#[derive(Default)]
pub(crate) struct Faults(pub Vec<FieldError>);

impl Faults {
    /// `describe` gives the value to show and the rule that it breaks.
    pub fn add(&mut self, place: &Place, kind: FieldErrorKind, describe: impl FnOnce() -> (Option<Value>, String)) {
        if self.0.len() < MAX_FAULTS {
            let (value, detail) = describe();
            self.0.push(FieldError { path: place.path(), kind, value, detail });
        }
    }

    pub fn invalid(&mut self, place: &Place, value: &Value, detail: &str) {
        self.add(place, FieldErrorKind::Invalid, || (Some(value.clone()), detail.to_owned()));
    }

    pub fn extend(&mut self, more: impl IntoIterator<Item = FieldError>) {
        self.0.extend(more.into_iter().take(MAX_FAULTS - self.0.len()));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
