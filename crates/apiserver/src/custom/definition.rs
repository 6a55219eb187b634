//! What is kept of an established CustomResourceDefinition, and the resources that it gives rise to.

use std::borrow::Cow;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use keelson_custom::Schema;
use keelson_kinds::{Resource, Scalable};
use keelson_primitives::JsonExt;
use keelson_store::{Collection, Object};
use serde_json::Value;

use super::columns::Columns;
use super::review::Webhook;
use super::version_priority;
use crate::registry::{Named, Served};

/// One generation of a definition, under the names that it was granted. It is replaced, never changed.
pub struct Definition {
    /// The stored definition. Schemas are read from it when they are first needed.
    pub source: Arc<Object>,
    pub(super) generation: i64,
    pub(super) names: Value,
    /// Also those that are not served, since objects and managers may still be in them.
    pub(super) versions: Vec<Version>,
    storage: usize,
    pub(super) webhook: Option<Webhook>,
    is_terminating: AtomicBool,
    is_retired: AtomicBool,
}

pub struct Version {
    pub(super) api_version: String,
    /// Unique in this process. A stored object is marked with it once it is known to need no change in this version.
    pub(super) stamp: u64,
    pub(super) scale: Option<ScalePaths>,
    pub(super) has_status: bool,
    selectable_fields: Vec<String>,
    columns: Columns,
    schema: OnceLock<Schema>,
}

/// JSON paths as the definition gives them, with a leading dot.
pub struct ScalePaths {
    pub spec_replicas: String,
    pub status_replicas: String,
    pub label_selector: String,
}

/// One version of a custom resource.
#[derive(Clone)]
pub struct Custom {
    pub definition: Arc<Definition>,
    index: usize,
}

impl Definition {
    /// `tree` is `source`, and need not have its schemas.
    pub(super) fn new(source: Arc<Object>, tree: &Value, webhook: Option<Webhook>) -> Self {
        let versions = tree.items_at("spec.versions");
        Self {
            source,
            generation: tree.int_at("metadata.generation"),
            names: tree.at("status.acceptedNames").clone(),
            versions: versions.iter().map(|version| Version::new(tree.str_at("spec.group"), version)).collect(),
            storage: versions.iter().position(|version| version.bool_at("storage")).unwrap_or_default(),
            webhook,
            is_terminating: AtomicBool::new(false),
            is_retired: AtomicBool::new(false),
        }
    }

    /// A resource for each served version, the preferred one first.
    pub(super) fn resources(self: &Arc<Self>, tree: &Value, collection: &Collection) -> Vec<Arc<Served>> {
        let owned = |text: &str| Cow::Owned(text.to_owned());
        let resource = |(index, version): (usize, &Value)| {
            let own = &self.versions[index];
            let resource = Named {
                group: owned(tree.str_at("spec.group")),
                version: owned(version.str_at("name")),
                kind: owned(self.names.str_at("kind")),
                plural: owned(self.names.str_at("plural")),
                singular: self.names.str_at("singular").to_owned(),
                short_names: self.names.strings_at("shortNames").map(owned).collect(),
                categories: self.names.strings_at("categories").map(owned).collect(),
                deprecation: deprecation(tree, version).map(Cow::Owned),
                rules: Resource::custom(tree.str_at("spec.scope") == "Namespaced", own.has_status, own.scale.is_some()),
            };
            Arc::new(Served::new(resource, collection.clone(), Some(Custom { definition: self.clone(), index })))
        };
        let versions = tree.items_at("spec.versions").iter().enumerate();
        let mut all: Vec<_> = versions.filter(|(_, version)| version.bool_at("served")).map(resource).collect();
        all.sort_by_cached_key(|served| version_priority(&served.resource.version));
        all
    }

    /// The version with this `apiVersion`.
    pub(super) fn find(&self, api_version: &str) -> Option<usize> {
        self.versions.iter().position(|version| version.api_version == api_version)
    }

    pub(super) fn schema(&self, index: usize) -> &Schema {
        self.versions[index].schema.get_or_init(|| {
            let pointer = format!("/spec/versions/{index}/schema/openAPIV3Schema");
            Schema::new(self.source.to_value().pointer_mut(&pointer).map(Value::take).unwrap_or_default())
        })
    }

    /// The `apiVersion` that objects are written in.
    pub fn stored_as(&self) -> &str {
        &self.versions[self.storage].api_version
    }

    pub fn list_kind(&self) -> &str {
        self.names.str_at("listKind")
    }

    /// Whether its objects are being deleted.
    pub fn is_terminating(&self) -> bool {
        self.is_terminating.load(Ordering::SeqCst)
    }

    pub(super) fn begin_terminating(&self) {
        self.is_terminating.store(true, Ordering::SeqCst);
    }

    /// Whether the definition has since been changed or removed.
    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::SeqCst)
    }

    pub(super) fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
    }
}

impl Version {
    fn new(group: &str, version: &Value) -> Self {
        static NEXT_STAMP: AtomicU64 = AtomicU64::new(1);
        let subresource = |name| version.at("subresources").get(name).filter(|given| given.is_object());
        let fields = version.items_at("selectableFields").iter();
        Self {
            api_version: format!("{group}/{}", version.str_at("name")),
            stamp: NEXT_STAMP.fetch_add(1, Ordering::Relaxed),
            scale: subresource("scale").map(|scale| ScalePaths {
                spec_replicas: scale.str_at("specReplicasPath").to_owned(),
                status_replicas: scale.str_at("statusReplicasPath").to_owned(),
                label_selector: scale.str_at("labelSelectorPath").to_owned(),
            }),
            has_status: subresource("status").is_some(),
            selectable_fields: fields.map(|field| dotted(field.str_at("jsonPath")).to_owned()).collect(),
            columns: Columns::new(version.items_at("additionalPrinterColumns")),
            schema: OnceLock::new(),
        }
    }
}

impl Custom {
    pub(super) fn version(&self) -> &Version {
        &self.definition.versions[self.index]
    }

    /// Tells this version from every other, also of earlier generations.
    pub fn stamp(&self) -> u64 {
        self.version().stamp
    }

    pub fn schema(&self) -> &Schema {
        self.definition.schema(self.index)
    }

    pub fn columns(&self) -> &Columns {
        &self.version().columns
    }

    /// Whether a field selector may name this dotted path.
    pub fn is_selectable(&self, field: &str) -> bool {
        self.version().selectable_fields.iter().any(|selectable| selectable == field)
    }

    pub fn scalable(&self) -> Option<Scalable<'_>> {
        self.version().scale.as_ref().map(|paths| Scalable {
            spec_replicas: dotted(&paths.spec_replicas),
            status_replicas: dotted(&paths.status_replicas),
            selector: dotted(&paths.label_selector),
            selector_is_map: false,
        })
    }
}

fn dotted(json_path: &str) -> &str {
    json_path.strip_prefix('.').unwrap_or(json_path)
}

/// The warning for a deprecated version. Unless the definition words it, it points to the best newer version.
fn deprecation(definition: &Value, version: &Value) -> Option<String> {
    if !version.bool_at("deprecated") {
        return None;
    }
    if let Some(worded) = version.at("deprecationWarning").as_str() {
        return Some(worded.to_owned()).filter(|text| !text.is_empty());
    }
    let (group, kind) = (definition.str_at("spec.group"), definition.str_at("spec.names.kind"));
    let (name, versions) = (version.str_at("name"), definition.items_at("spec.versions").iter());
    let current = versions.filter(|it| it.bool_at("served") && !it.bool_at("deprecated")).map(|it| it.str_at("name"));
    let best = current.min_by_key(|it| version_priority(it)).filter(|it| version_priority(it) < version_priority(name));
    let advice = best.map(|best| format!("; use {group}/{best} {kind}")).unwrap_or_default();
    Some(format!("{group}/{name} {kind} is deprecated{advice}"))
}
