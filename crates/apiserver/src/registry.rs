//! The resources that are served, each joined to its schema and its collection in the store.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{Arc, OnceLock};

use keelson_admission::Lookup;
use keelson_kinds::Resource;
use keelson_primitives::{JsonExt, Status};
use keelson_schema::Type;
use keelson_store::{Collection, Filter, Layout, Object, SelectableField, Store};
use serde_json::Value;

use crate::discovery::Discovery;
use crate::wire::encode::builtin_type;

/// Fields that lists and watches look objects up by, so that they need not scan.
const INDEXED_FIELDS: [(&str, &str); 2] = [("pods", "spec.nodeName"), ("services", "spec.clusterIP")];

/// One version of one resource.
pub struct Served {
    pub resource: Resource,
    /// The plural with its group.
    pub name: String,
    pub api_version: String,
    /// Shared by all versions of the resource.
    pub collection: Collection,
}

impl Served {
    pub fn ty(&self) -> Result<Type<'_>, Status> {
        builtin_type(&self.api_version, self.resource.kind)
    }

    /// Whether the stored bytes are already in this version.
    pub fn is_stored_version(&self) -> bool {
        self.resource.stored_as.is_none()
    }

    /// A stored object as a tree in this version.
    pub fn read(&self, stored: &Object) -> Value {
        self.to_served(stored.to_value())
    }

    pub fn to_served(&self, mut object: Value) -> Value {
        if !self.is_stored_version() {
            self.resource.strategy.to_served(&mut object);
            object.set_at("apiVersion", self.api_version.as_str());
        }
        object
    }

    pub fn to_storage(&self, mut object: Value) -> Value {
        if let Some(api_version) = self.resource.stored_as {
            self.resource.strategy.to_storage(&mut object);
            object.set_at("apiVersion", api_version);
        }
        object
    }
}

/// A fixed set of resources, with the documents that describe it.
pub struct Registry {
    /// In the order of discovery.
    all: Vec<Arc<Served>>,
    /// Built-in resources with one plural are the same objects, even across groups, as the two kinds of Event are.
    by_plural: HashMap<String, Vec<Arc<Served>>>,
    discovery: OnceLock<Discovery>,
}

impl Registry {
    pub fn new(resources: &[Resource], store: &Store) -> Self {
        let mut registry = Self { all: Vec::new(), by_plural: HashMap::new(), discovery: OnceLock::new() };
        for resource in resources {
            let served = Arc::new(Served {
                resource: *resource,
                name: resource.qualified_plural(),
                api_version: resource.api_version(),
                collection: store.collection(layout(resource, resources)),
            });
            registry.by_plural.entry(resource.plural.to_owned()).or_default().push(served.clone());
            registry.all.push(served);
        }
        registry
    }

    pub fn all(&self) -> &[Arc<Served>] {
        &self.all
    }

    pub fn find(&self, group: &str, version: &str, plural: &str) -> Option<&Arc<Served>> {
        self.by_plural.get(plural)?.iter().find(|it| it.resource.group == group && it.resource.version == version)
    }

    /// Every version in which the objects of `served` can be had, itself included.
    pub fn versions_of(&self, served: &Served) -> &[Arc<Served>] {
        let namesakes = self.by_plural.get(served.resource.plural).map_or(&[][..], Vec::as_slice);
        // The metrics of pods and nodes share their plurals, and come last.
        &namesakes[..namesakes.partition_point(|other| !crate::usage::serves(other))]
    }

    /// The preferred version of the resource with this plural and group.
    fn named(&self, name: &str) -> Option<&Arc<Served>> {
        self.by_plural.get(name.split('.').next()?)?.iter().find(|served| served.name == name)
    }

    /// A resource that the server cannot work without.
    pub fn builtin(&self, name: &str) -> &Arc<Served> {
        self.named(name).unwrap_or_else(|| panic!("{name} is not among the built-in resources"))
    }

    pub fn discovery(&self) -> &Discovery {
        self.discovery.get_or_init(|| Discovery::new(&self.all))
    }
}

impl Lookup for Registry {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Value> {
        Some(self.named(resource)?.collection.get(namespace, name)?.to_value())
    }

    fn list(&self, resource: &str, namespace: &str) -> Vec<Value> {
        let Some(served) = self.named(resource) else { return Vec::new() };
        let (snapshot, filter) = (served.collection.snapshot(), Filter::in_namespace(namespace));
        snapshot.select(&filter, None).map(|object| object.to_value()).collect()
    }

    fn visit(&self, resource: &str, namespace: &str, visitor: &mut dyn FnMut(&Value) -> ControlFlow<()>) -> usize {
        let Some(served) = self.named(resource) else { return 0 };
        let (snapshot, filter) = (served.collection.snapshot(), Filter::in_namespace(namespace));
        _ = snapshot.select(&filter, None).try_for_each(|object| visitor(&object.to_value()));
        snapshot.select(&filter, None).count()
    }

    fn label(&self, resource: &str, name: &str, key: &str) -> Option<String> {
        self.named(resource)?.collection.get("", name)?.labels().get(key).map(str::to_owned)
    }

    fn revision(&self, resource: &str) -> u64 {
        self.named(resource).map_or(0, |served| served.collection.revision())
    }
}

/// Resources that share their objects share a layout, which has the selectable fields of them all.
fn layout(resource: &Resource, all: &[Resource]) -> Layout {
    let mut fields: Vec<SelectableField> = Vec::new();
    for field in all.iter().filter(|other| other.plural == resource.plural).flat_map(|other| other.selectable_fields) {
        if !fields.iter().any(|known| known.name == field.name) {
            let paths = field.paths.iter().map(|path| (*path).to_owned()).collect();
            fields.push(SelectableField { name: field.name.to_owned(), paths, absent: field.absent.to_owned() });
        }
    }
    let first = all.iter().find(|other| other.plural == resource.plural).unwrap_or(resource);
    let layout = Layout::builtin(first.group, first.plural).with_fields(fields);
    match INDEXED_FIELDS.iter().find(|(plural, _)| *plural == resource.plural) {
        Some((_, field)) => layout.indexed_by(field),
        None => layout,
    }
}
