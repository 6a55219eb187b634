//! What field management needs to know of a type: which values have parts, and how list items are told apart.

use keelson_schema::{Field, ListType, Shape, Type};
use serde_json::Value;

use super::step;
use crate::tree::Members;

/// The schema of one value.
#[derive(Clone, Copy)]
pub(super) struct Schema<'a> {
    /// `None` where any JSON may stand. There, objects have parts and lists do not.
    pub ty: Option<Type<'a>>,
    is_atomic: bool,
}

impl<'a> Schema<'a> {
    pub fn of(ty: Type<'a>) -> Self {
        Self::new(ty, ty.is_atomic())
    }

    fn new(ty: Type<'a>, is_atomic: bool) -> Self {
        match ty.shape() {
            // An embedded object of a built-in type is one value. Unknown fields of a custom resource have no name.
            Shape::Any => Self { ty: None, is_atomic: is_atomic || !ty.name().is_empty() },
            _ => Self { ty: Some(ty), is_atomic },
        }
    }

    /// Whether a value is managed only as a whole.
    pub fn is_atomic(self) -> bool {
        self.is_atomic
    }

    /// The schema of a member, and whether it is a declared field and not a key of a map.
    pub fn member(self, name: &str) -> (Self, bool) {
        if let Some(Shape::Map(values)) = self.ty.map(Type::shape) {
            return (Self::of(values), false);
        }
        match self.ty.and_then(|ty| ty.field(name)) {
            Some(field) => (Self::new(field.ty(), field.is_atomic()), true),
            None => (Self { ty: None, is_atomic: false }, false),
        }
    }

    /// The members of `value`, if it is an object whose members are managed one by one.
    pub fn granular_object(self, value: &Value) -> Option<&Members> {
        value.as_object().filter(|_| !self.is_atomic)
    }

    /// The rules for the items, if this is a list whose items are managed one by one.
    pub fn list(self) -> Option<List<'a>> {
        let ty = self.ty.filter(|_| !self.is_atomic)?;
        let Shape::List(item) = ty.shape() else { return None };
        let mut keys = Vec::new();
        if ty.list_type() == ListType::Map {
            keys.extend(ty.list_keys());
            keys.sort_unstable();
        }
        Some(List { items: Self::of(item), keys })
    }
}

/// A list whose items have an identity.
pub(super) struct List<'a> {
    pub items: Schema<'a>,
    /// Sorted. Empty for a set, whose items are their own identity.
    pub keys: Vec<&'a str>,
}

impl List<'_> {
    /// The step that leads to `item`. A key that it omits counts with its default, or not at all if there is none.
    pub fn step(&self, item: &Value) -> String {
        if self.keys.is_empty() {
            return step::value(item);
        }
        let omitted = self.keys.iter().filter(|key| item.get(key).is_none());
        let defaults: Members = omitted.filter_map(|key| Some(((*key).to_owned(), self.default_of(key)?))).collect();
        step::keyed(self.keys.iter().filter_map(|key| Some((*key, item.get(key).or_else(|| defaults.get(*key))?))))
    }

    pub fn default_of(&self, key: &str) -> Option<Value> {
        let item = self.items.ty?;
        let field = item.field(key)?;
        field.default().or_else(|| item.group_version().and_then(|_| implied_default(field)))
    }
}

/// A scalar that a built-in type always writes has its zero value for a default.
fn implied_default(field: Field<'_>) -> Option<Value> {
    match field.ty().shape() {
        _ if field.is_pointer() || field.omits_empty() => None,
        Shape::String => Some("".into()),
        Shape::Int32 | Shape::Int64 => Some(0.into()),
        Shape::Bool => Some(false.into()),
        _ => None,
    }
}
