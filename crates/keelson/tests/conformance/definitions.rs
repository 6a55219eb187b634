//! CustomResourceDefinitions for tests to build on.

use keelson_e2e::{Scene, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::with;

const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

/// A schema that allows anything.
pub fn anything() -> Value {
    json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}

pub fn object_of(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

/// A served version. Objects are stored as `v1`.
pub fn version(name: &str, schema: Value) -> Value {
    json!({"name": name, "served": true, "storage": name == "v1", "schema": {"openAPIV3Schema": schema}})
}

/// A namespaced custom kind, by default in a group of the scene's own.
pub struct Defined<'a> {
    pub scene: &'a Scene,
    pub group: String,
    pub kind: &'static str,
    pub plural: String,
}

impl<'a> Defined<'a> {
    /// Widgets with one version.
    #[track_caller]
    pub fn widgets(scene: &'a Scene, schema: Value) -> Self {
        Self::new(scene, "Widget", json!({"versions": [version("v1", schema)]}))
    }

    /// Creates a definition with `spec` laid over the usual one, and waits until it is served.
    #[track_caller]
    pub fn new(scene: &'a Scene, kind: &'static str, spec: Value) -> Self {
        let plural = format!("{}s", kind.to_lowercase());
        let names = json!({"kind": kind, "plural": plural});
        let usual = json!({"group": format!("{}.example.com", scene.namespace), "scope": "Namespaced", "names": names});
        let spec = with(usual, &spec);
        let defined = Self { scene, group: spec.str_at("group").to_owned(), kind, plural };
        scene.create(DEFINITIONS, &json!({"metadata": {"name": defined.name()}, "spec": spec}));
        defined.list("v1");
        defined
    }

    pub fn name(&self) -> String {
        format!("{}.{}", self.plural, self.group)
    }

    /// The path of the definition itself.
    pub fn definition(&self) -> String {
        format!("{DEFINITIONS}/{}", self.name())
    }

    /// The path of the collection in the scene's namespace, followed by `rest`.
    pub fn path(&self, version: &str, rest: &str) -> String {
        self.scene.path(&format!("{}/{version}", self.group), &format!("{}{rest}", self.plural))
    }

    pub fn object(&self, version: &str, name: &str, fields: Value) -> Value {
        let api_version = format!("{}/{version}", self.group);
        with(json!({"apiVersion": api_version, "kind": self.kind, "metadata": {"name": name}}), &fields)
    }

    #[track_caller]
    pub fn create(&self, version: &str, name: &str, fields: Value) -> Value {
        self.scene.api.create(&self.path(version, ""), &self.object(version, name, fields))
    }

    /// Waits until the objects can be listed. Upstream answers 429 at first, and after each change of definition.
    #[track_caller]
    pub fn list(&self, version: &str) -> Value {
        let list = || Some(self.scene.api.call("GET", &self.path(version, "")).send()).filter(|it| it.code == 200);
        until("the kind to be served", list).ok()["items"].take()
    }

    /// Patches the definition's spec.
    #[track_caller]
    pub fn redefine(&self, spec: Value) {
        self.scene.api.patch(&self.definition(), &json!({"spec": spec}));
    }
}
