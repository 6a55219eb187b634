//! Validation that the catalog's `+k8s:` tags state.
//!
//! A kind's tags are compiled on first use into a tree that has only the paths leading to one, so a kind without
//! tags costs one look-up. Whatever an update leaves unchanged is not checked.
//!
//! Upstream evaluates a tag marked alpha, but answers with the errors of the hand-written rule that it repeats. So
//! such a tag speaks here only if the hand-written rules found nothing.

mod check;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, HashSet};
use std::sync::{LazyLock, OnceLock};

use keelson_primitives::{FeatureGates, FieldErrors};
use keelson_schema::{Catalog, Shape, Type};
use serde_json::Value;

use self::syntax::Tag;
use super::Walk;
use crate::Resource;

/// A place in a kind that has tags, or has some below it.
struct Node {
    ty: Type<'static>,
    /// Whether a zero value counts as set.
    is_pointer: bool,
    tags: Vec<Tag>,
    members: Vec<(&'static str, Node)>,
    /// The items of a list, or the values of a map.
    element: Option<Box<Node>>,
}

/// Adds what the tags of a resource find to the errors of its hand-written rules. `old` is `None` on create.
pub fn validate(
    resource: &Resource,
    (object, old): (&Value, Option<&Value>),
    gates: &FeatureGates,
    errors: &mut FieldErrors,
) {
    fn identity(resource: &Resource) -> [&'static str; 3] {
        [resource.group, resource.version, resource.kind]
    }
    static COMPILED: LazyLock<HashMap<[&str; 3], OnceLock<Option<Node>>>> =
        LazyLock::new(|| crate::resources().iter().map(|resource| (identity(resource), OnceLock::new())).collect());

    let compile = || Node::of_kind(resource.group, resource.version, resource.kind);
    if let Some(Some(root)) = COMPILED.get(&identity(resource)).map(|slot| slot.get_or_init(compile)) {
        root.add_errors(object, old, gates, errors);
    }
}

impl Node {
    fn of_kind(group: &str, version: &str, kind: &str) -> Option<Self> {
        Self::compile(Catalog::builtin().kind(group, version, kind)?, None, &mut Vec::new())
    }

    /// `None` if there is nothing to check. `enclosing` ends the descent into a type that holds itself.
    fn compile(
        ty: Type<'static>,
        field: Option<keelson_schema::Field<'static>>,
        enclosing: &mut Vec<Type<'static>>,
    ) -> Option<Self> {
        if enclosing.contains(&ty) {
            return None;
        }
        enclosing.push(ty);
        let member = |field: keelson_schema::Field<'static>| {
            Some((field.name(), Self::compile(field.ty(), Some(field), enclosing)?))
        };
        let members: Vec<_> = ty.fields().filter_map(member).collect();
        let element = match ty.shape() {
            Shape::List(element) | Shape::Map(element) => Self::compile(element, None, enclosing).map(Box::new),
            _ => None,
        };
        enclosing.pop();
        let texts = field.into_iter().flat_map(|field| field.tags()).chain(ty.tags());
        let tags: Vec<_> = texts.filter_map(Tag::parse).collect();
        let is_pointer = field.is_some_and(|field| field.is_pointer());
        let matters = !tags.is_empty() || !members.is_empty() || element.is_some();
        matters.then_some(Self { ty, is_pointer, tags, members, element })
    }

    fn add_errors(&self, object: &Value, old: Option<&Value>, gates: &FeatureGates, errors: &mut FieldErrors) {
        let pass = check::Pass { gates, with_shadows: errors.is_empty() };
        let mut found: Vec<_> = Walk::errors(object, |root| pass.visit(self, root, old, "")).into_iter().collect();
        let known: HashSet<_> = errors.iter().map(|error| (error.path.as_str(), error.kind)).collect();
        found.retain(|error| !known.contains(&(error.path.as_str(), error.kind)));
        errors.extend(found);
    }
}
