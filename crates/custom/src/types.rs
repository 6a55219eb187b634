//! The type by which managed fields and server-side apply know a custom resource.

use keelson_schema::{Builder, Catalog, Fact, FieldSpec, Layout, ListType, TypeId};

use crate::node::{Additional, Kind, META_FIELDS, Node};
use crate::resources::object_meta;

/// A catalog, and the resource's type in it.
pub(crate) fn build(root: &Node) -> (Catalog, TypeId) {
    let metadata = Builder::builtin(object_meta()).expect("ObjectMeta is built in");
    let mut builder = Builder::default();
    let string = builder.add(Layout::String, &[]);
    let mut types = Types { builder, string, metadata };
    let id = types.object(root, true, root.preserves_unknown);
    (types.builder.finish(), id)
}

struct Types {
    builder: Builder,
    string: TypeId,
    metadata: TypeId,
}

impl Types {
    /// Below a node that preserves unknown fields, an applied configuration may have them anywhere. Pruning follows.
    fn add(&mut self, node: &Node, is_open: bool) -> TypeId {
        let is_open = is_open || node.preserves_unknown;
        let layout = match node.kind {
            Kind::Object => return self.object(node, node.is_embedded, is_open),
            Kind::Any if !node.properties.is_empty() => return self.object(node, node.is_embedded, is_open),
            Kind::Array => return self.list(node, is_open),
            Kind::Any | Kind::IntOrString | Kind::Unknown => Layout::Any,
            // Apply takes any scalar for these, and leaves the refusal to validation.
            Kind::String if !matches!(node.constraints.format_name.as_str(), "" | "byte") => Layout::IntOrString,
            Kind::String => return self.string,
            Kind::Integer => Layout::Int64,
            Kind::Number => Layout::Float,
            Kind::Boolean => Layout::Bool,
        };
        self.builder.add(layout, &[])
    }

    fn list(&mut self, node: &Node, is_open: bool) -> TypeId {
        let item = match &node.items {
            Some(item) => self.add(item, is_open),
            None => self.builder.add(Layout::Any, &[]),
        };
        let list_type = match node.list_type {
            ListType::Atomic => "atomic",
            ListType::Set => "set",
            ListType::Map => "map",
        };
        let keys = node.list_keys.iter().map(|key| (Fact::ListKey, key.as_str()));
        self.builder.add(Layout::List(item), &keys.chain([(Fact::ListType, list_type)]).collect::<Vec<_>>())
    }

    fn object(&mut self, node: &Node, is_resource: bool, is_open: bool) -> TypeId {
        let mut facts = Vec::from_iter(node.is_atomic_map.then_some((Fact::MapType, "atomic")));
        if let Some(values) = node.additional.schema().filter(|_| !is_resource) {
            let values = self.add(values, is_open);
            return self.builder.add(Layout::Map(values), &facts);
        }
        if is_open || matches!(node.additional, Additional::Allowed | Additional::Schema(_)) {
            facts.push((Fact::PreserveUnknown, ""));
        }
        let mut members = Vec::new();
        for (name, property) in &node.properties {
            if !(is_resource && META_FIELDS.contains(&name.as_str())) {
                // Only the keys of a list need their defaults here, and they are scalars.
                let default = property.default.as_ref().filter(|it| !it.is_object() && !it.is_array());
                members.push((name.as_str(), self.add(property, is_open), default.map(ToString::to_string)));
            }
        }
        if is_resource {
            let types = [self.string, self.string, self.metadata];
            members.extend(META_FIELDS.into_iter().zip(types).map(|(name, ty)| (name, ty, None)));
        }
        let defaults: Vec<_> = members.iter().map(|(.., it)| it.as_deref().map(|it| (Fact::Default, it))).collect();
        let fields: Vec<_> = (members.iter().zip(&defaults))
            .map(|(&(name, ty, _), default)| FieldSpec { name, ty, required: false, facts: default.as_slice() })
            .collect();
        self.builder.add(Layout::Struct(&fields), &facts)
    }
}
