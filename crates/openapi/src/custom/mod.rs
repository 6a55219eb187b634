//! Custom resources, as their definitions describe them.

mod schema;
#[cfg(test)]
mod tests;

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::models::{Models, set_list};
use crate::paths::Paths;
use crate::{Dialect, Resource, Subresource};

/// One served version of a CustomResourceDefinition.
pub(crate) struct Custom {
    definition: Arc<Value>,
    version_index: usize,
}

/// A generation stands for the whole spec, which is too large to hash on every change.
impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        let definition = &self.definition;
        (definition.name(), definition.str_at("metadata.uid"), definition.int_at("metadata.generation")).hash(state);
        (self.names(), self.version_index).hash(state);
    }
}

impl Custom {
    pub fn served_versions(definition: Arc<Value>) -> impl Iterator<Item = Custom> {
        (0..definition.items_at("spec.versions").len())
            .map(move |version_index| Custom { definition: definition.clone(), version_index })
            .filter(|custom| custom.version().bool_at("served"))
    }

    pub fn group_version(&self) -> (&str, &str) {
        (self.definition.str_at("spec.group"), self.version().str_at("name"))
    }

    pub fn definition_name(&self) -> &str {
        self.definition.name()
    }

    /// Adds the models of the kind and of its list, and the operations on them.
    pub fn publish(&self, paths: &mut Paths, dialect: Dialect) {
        let [plural, kind, list_kind] = self.names();
        let root = self.version().at("schema.openAPIV3Schema");
        let is_open = self.definition.bool_at("spec.preserveUnknownFields");
        let model = schema::of_kind(paths.models(), root, is_open, dialect);
        let object = self.define(paths.models(), kind, model);
        let model = schema::of_list(paths.models(), kind, plural, &object);
        let list = self.define(paths.models(), list_kind, model);
        paths.add_custom(&self.resource(), &object, &list);
    }

    fn version(&self) -> &Value {
        &self.definition.items_at("spec.versions")[self.version_index]
    }

    /// The plural, the kind and the kind of lists. A name that is asked for may not have been accepted.
    fn names(&self) -> [&str; 3] {
        ["plural", "kind", "listKind"].map(|name| match self.definition.at("status.acceptedNames").str_at(name) {
            "" => self.definition.at("spec.names").str_at(name),
            accepted => accepted,
        })
    }

    fn define(&self, models: &mut Models, kind: &str, mut model: Value) -> Value {
        let (group, version) = self.group_version();
        model["x-kubernetes-group-version-kind"] = json!([{ "group": group, "version": version, "kind": kind }]);
        let selectable = self.version().items_at("selectableFields").iter();
        let paths = selectable.map(|field| json!({ "fieldPath": field.str_at("jsonPath").trim_start_matches('.') }));
        set_list(&mut model, "x-kubernetes-selectable-fields", paths);
        let name: Vec<_> = group.rsplit('.').chain([version, kind]).collect();
        models.define(&name.join("."), model)
    }

    fn resource(&self) -> Resource {
        let ((group, version), [plural, kind, _]) = (self.group_version(), self.names());
        let words = |text: &str| text.split(' ').map(str::to_owned).collect();
        let subresources = ["scale", "status"].into_iter().filter(|name| self.version().at("subresources").has(name));
        let subresource = |name: &str| Subresource {
            name: name.into(),
            group: group.into(),
            version: version.into(),
            kind: kind.into(),
            verbs: words("get patch update"),
        };
        Resource {
            group: group.into(),
            version: version.into(),
            plural: plural.into(),
            kind: kind.into(),
            namespaced: self.definition.str_at("spec.scope") == "Namespaced",
            returns_deleted_object: false,
            // Custom resources have no paths under `/watch`.
            verbs: words("create delete deletecollection get list patch update"),
            subresources: subresources.map(subresource).collect(),
        }
    }
}
