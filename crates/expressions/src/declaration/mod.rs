//! What a variable holds: its type, how large it can be, and how its JSON is read.

mod catalog;
mod escape;
mod schema;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use escape::escape;

use crate::Type;

/// The largest request body, which bounds whatever a schema leaves unbounded.
const MAX_REQUEST_BYTES: u64 = 3 << 20;

/// What fits between two quotes or brackets.
const MAX_CONTENT_BYTES: u64 = MAX_REQUEST_BYTES - 2;

static DYNAMIC: Declaration = Declaration::leaf(Type::Dyn, MAX_CONTENT_BYTES, 1);

/// The type of a variable or of a part of one. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Declaration {
    ty: Type,
    /// A list's items, a map's values, or what an optional holds.
    element: Option<Arc<Declaration>>,
    identity: Identity,
    /// Bytes, items or entries. Upstream leaves it at 0 for numbers and objects, and estimates depend on that.
    max_size: u64,
    min_json_bytes: u64,
}

/// What makes two items of a list the same item.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Identity {
    Position,
    Value,
    /// The escaped names of the key fields.
    Keys(Vec<String>),
}

impl Declaration {
    const fn leaf(ty: Type, max_size: u64, min_json_bytes: u64) -> Declaration {
        Declaration { ty, element: None, identity: Identity::Position, max_size, min_json_bytes }
    }

    fn around(element: Declaration, ty: Type, max_size: u64) -> Declaration {
        Declaration { element: Some(Arc::new(element)), ..Declaration::leaf(ty, max_size, 2) }
    }

    /// Any value of `ty` that fits in a request.
    pub fn of(ty: Type) -> Declaration {
        match ty {
            Type::List(item) => Declaration::list(Declaration::of((*item).clone())),
            Type::Map(_, ref value) => {
                Declaration { ty: ty.clone(), ..Declaration::map(Declaration::of((**value).clone())) }
            }
            Type::Optional(value) => Declaration::optional(Declaration::of((*value).clone())),
            Type::Dyn => DYNAMIC.clone(),
            Type::String | Type::Bytes => Declaration::leaf(ty, MAX_CONTENT_BYTES, 2),
            Type::Duration => Declaration::leaf(ty, 32, 3),
            Type::Timestamp => Declaration::leaf(ty, 32, 21),
            Type::Bool | Type::Null => Declaration::leaf(ty, 0, 4),
            Type::Object(_) => Declaration::leaf(ty, 0, 2),
            _ => Declaration::leaf(ty, 0, 1),
        }
    }

    pub fn dynamic() -> Declaration {
        Declaration::of(Type::Dyn)
    }

    pub fn bool() -> Declaration {
        Declaration::of(Type::Bool)
    }

    pub fn int() -> Declaration {
        Declaration::of(Type::Int)
    }

    pub fn double() -> Declaration {
        Declaration::of(Type::Double)
    }

    pub fn string() -> Declaration {
        Declaration::of(Type::String)
    }

    pub fn list(item: Declaration) -> Declaration {
        let (ty, max_items) = (Type::list(item.ty.clone()), MAX_CONTENT_BYTES / (item.min_json_bytes + 1));
        Declaration::around(item, ty, max_items)
    }

    /// A map with string keys.
    pub fn map(value: Declaration) -> Declaration {
        let ty = Type::map(Type::String, value.ty.clone());
        // An entry also takes a short key, its quotes, a colon and a comma.
        let max_entries = MAX_CONTENT_BYTES / (value.min_json_bytes + 6);
        Declaration::around(value, ty, max_entries)
    }

    /// A variable that is `optional.none()` unless it is bound, as `oldSelf` can be.
    pub fn optional(value: Declaration) -> Declaration {
        let (ty, max_size) = (Type::optional(value.ty.clone()), value.max_size);
        Declaration::around(value, ty, max_size)
    }

    /// An object with these properties. Objects with the same name are of the same type.
    pub fn object<'n>(name: &str, properties: impl IntoIterator<Item = (&'n str, Declaration)>) -> Declaration {
        let field = |(property, declaration): (&str, _)| {
            Some((escape(property)?.into(), Field { property: property.into(), declaration }))
        };
        let fields = properties.into_iter().filter_map(field).collect();
        Declaration::of(Type::Object(Arc::new(Object { name: name.into(), fields, open: false })))
    }

    pub fn ty(&self) -> &Type {
        &self.ty
    }

    /// How many values of this type one request can hold. A rule under an unbounded list may run that often.
    pub fn max_occurrences(&self) -> u64 {
        MAX_REQUEST_BYTES / (self.min_json_bytes + 1)
    }

    pub(crate) fn max_size(&self) -> u64 {
        self.max_size
    }

    /// An object's property, by its name in JSON.
    pub fn property(&self, name: &str) -> Option<&Declaration> {
        Some(&self.fields()?.property(name)?.1.declaration)
    }

    /// A list's items, or a map's values.
    pub fn declared_element(&self) -> Option<&Declaration> {
        self.element.as_deref()
    }

    /// Whatever is inside a dynamic value is dynamic.
    pub(crate) fn element(&self) -> &Declaration {
        self.declared_element().unwrap_or(&DYNAMIC)
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.identity
    }

    pub(crate) fn fields(&self) -> Option<&Object> {
        if let Type::Object(object) = &self.ty { Some(object) } else { None }
    }

    fn identified_by<'k>(self, list_type: &str, keys: impl Iterator<Item = &'k str>) -> Declaration {
        let identity = match list_type {
            "set" => Identity::Value,
            "map" => Identity::Keys(keys.filter_map(escape).map(String::from).collect()),
            _ => Identity::Position,
        };
        Declaration { identity, ..self }
    }
}

/// A type with named fields.
pub struct Object {
    name: Box<str>,
    /// By escaped name.
    fields: BTreeMap<Box<str>, Field>,
    /// Whether every name is a field of type `dyn`.
    open: bool,
}

pub(crate) struct Field {
    /// The name in JSON.
    pub property: Box<str>,
    pub declaration: Declaration,
}

impl Object {
    /// A type whose fields are checked only when the value is applied to a resource.
    pub(crate) fn open(name: &str) -> Type {
        Type::Object(Arc::new(Object { name: name.into(), fields: BTreeMap::new(), open: true }))
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A keyword such as `namespace` needs no escaping after a dot.
    pub(crate) fn field(&self, name: &str) -> Option<&Field> {
        self.fields.get(name).or_else(|| self.fields.get(escape::keyword(name)?))
    }

    /// Estimates, like upstream's, know a keyword only by its escaped name.
    pub(crate) fn exact_field(&self, name: &str) -> Option<&Declaration> {
        self.fields.get(name).map(|field| &field.declaration)
    }

    pub(crate) fn field_type(&self, name: &str) -> Option<Type> {
        self.field(name).map(|field| field.declaration.ty.clone()).or(self.open.then_some(Type::Dyn))
    }

    /// The field that a JSON member belongs to, with its escaped name.
    pub(crate) fn property(&self, property: &str) -> Option<(&str, &Field)> {
        self.fields.get_key_value(&*escape(property)?).map(|(name, field)| (&**name, field))
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Object) -> bool {
        self.name == other.name
    }
}

impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
