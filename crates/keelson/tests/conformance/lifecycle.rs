//! Takes any kind through discovery and every verb.

use keelson_e2e::{Events, Scene, becomes};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{assert_holds, names, patch, try_edit, update, with};

/// The verbs of a kind that is stored.
const VERBS: [&str; 8] = ["create", "delete", "deletecollection", "get", "list", "patch", "update", "watch"];

/// Finds a resource or subresource by way of each discovery document that leads to it, and returns its entry.
#[track_caller]
pub fn discover(scene: &Scene, api_version: &str, resource: &str) -> Value {
    if let Some((group, version)) = api_version.split_once('/') {
        let entry = json!({"name": group, "versions": [{"groupVersion": api_version, "version": version}]});
        assert_holds(&scene.api.get("/apis"), &json!({"groups": [entry]}));
        assert_holds(&scene.api.get(&format!("/apis/{group}")), &entry);
    } else {
        assert_holds(&scene.api.get("/api"), &json!({"versions": [api_version]}));
    }
    let document = scene.api.get(&root(api_version));
    assert_eq!(document["groupVersion"], api_version);
    let found = document.items_at("resources").iter().find(|entry| entry["name"] == resource);
    found.unwrap_or_else(|| panic!("{api_version} does not list {resource}")).clone()
}

/// The path under which a group version is served.
pub fn root(api_version: &str) -> String {
    format!("/{}/{api_version}", if api_version.contains('/') { "apis" } else { "api" })
}

/// A kind under test.
pub struct Kind<'a> {
    scene: &'a Scene,
    api_version: &'a str,
    resource: &'a str,
    /// The collection in the scene's namespace, if the kind has namespaces.
    pub collection: String,
    /// The collection across all namespaces.
    pub everywhere: String,
    sample: Value,
    distinguish: fn(u8) -> Value,
}

impl<'a> Kind<'a> {
    /// Checks that discovery offers every verb. `sample` is a valid object, less its type and name.
    #[track_caller]
    pub fn new(scene: &'a Scene, api_version: &'a str, resource: &'a str, sample: Value) -> Self {
        let entry = discover(scene, api_version, resource);
        assert_holds(&entry, &json!({"verbs": VERBS}));
        let root = root(api_version);
        let everywhere = format!("{root}/{resource}");
        let collection = match entry.bool_at("namespaced") {
            true => format!("{root}/namespaces/{}/{resource}", scene.namespace),
            false => everywhere.clone(),
        };
        let sample = with(sample, &json!({"apiVersion": api_version, "kind": entry["kind"]}));
        Self { scene, api_version, resource, collection, everywhere, sample, distinguish: |_| json!({}) }
    }

    /// For a kind whose objects must differ in more than the usual name: gives the fields of each one's own.
    pub fn distinguished_by(self, distinguish: fn(u8) -> Value) -> Self {
        Self { distinguish, ..self }
    }

    /// The query for this test's objects, narrowed by further label requirements that each start with a comma.
    pub fn selecting(&self, more: &str) -> String {
        format!("?labelSelector=test={}{more}", self.scene.namespace)
    }

    /// Creates the sample with a label `set`, checks that it reads back, and returns its path.
    #[track_caller]
    pub fn create(&self, number: u8, set: &str) -> String {
        let (api, id) = (&self.scene.api, &self.scene.namespace);
        let metadata = json!({"metadata": {"name": format!("{id}-{number}"), "labels": {"test": id, "set": set}}});
        let object = with(with(self.sample.clone(), &metadata), &(self.distinguish)(number));
        let created = self.scene.create(&self.collection, &object);
        assert_holds(&created, &object);
        assert!(created.has("metadata.uid") && created.has("metadata.creationTimestamp"), "{created}");
        let path = format!("{}/{}", self.collection, created.name());
        assert_holds(&api.get(&path), &with(object, &json!({"metadata": {"uid": created.at("metadata.uid")}})));
        path
    }

    /// Runs every verb, changing only labels and annotations.
    pub fn lives(&self) -> &Self {
        self.lives_with(json!({}), json!({}))
    }

    /// Runs every verb. The patch also sets the fields of `patched`, and the updates those of `updated`.
    pub fn lives_with(&self, patched: Value, updated: Value) -> &Self {
        let api = &self.scene.api;
        let marked = |mark: &str, fields: Value| {
            with(fields, &json!({"metadata": {"labels": {mark: "yes"}, "annotations": {mark: "yes"}}}))
        };
        let (patched, updated) = (marked("patched", patched), marked("updated", updated));
        let all = format!("{}{}", self.collection, self.selecting(""));
        let before = api.get(&all);
        assert_eq!(before.items_at("items"), [] as [Value; 0]);
        let watch = format!("{all}&watch=true&resourceVersion={}", before.str_at("metadata.resourceVersion"));
        let mut events = api.call("GET", &watch).events();

        let [first, second, bystander] = [(1, "main"), (2, "main"), (3, "other")].map(|(n, set)| self.create(n, set));
        for path in [&first, &second, &bystander] {
            expect(&mut events, "ADDED", path, &self.sample);
        }
        self.assert_listed("", &[&first, &second, &bystander]);
        self.assert_listed(",set=main", &[&first, &second]);

        patch(api, &first, &patched);
        expect(&mut events, "MODIFIED", &first, &patched);
        self.assert_listed(",patched=yes", &[&first]);
        assert_holds(&api.list(&format!("{}{}", self.everywhere, self.selecting(",patched=yes")))[0], &patched);
        self.patch_in_other_formats(&first);
        update(api, &first, &updated);
        expect(&mut events, "MODIFIED", &first, &updated);

        let uid = api.get(&first).at("metadata.uid").clone();
        self.delete(&first, &[&first], &mut events);
        self.assert_listed("", &[&second, &bystander]);

        let replacement = self.create(1, "main");
        assert_ne!(api.get(&replacement).at("metadata.uid"), &uid);
        for path in [&replacement, &second] {
            update(api, path, &updated);
        }
        self.assert_listed(",updated=yes", &[&replacement, &second]);
        self.delete(&format!("{all},set=main"), &[&replacement, &second], &mut events);
        self.assert_listed("", &[&bystander]);
        self.delete(&bystander, &[&bystander], &mut events);
        self.assert_listed("", &[]);
        self
    }

    /// Reads, patches and replaces the status of a new object.
    pub fn has_status(&self, patched: Value, updated: Value) -> &Self {
        self.write_through(&self.create(4, "status"), "status", &patched, &updated);
        self
    }

    /// Reads, patches and replaces a subresource that shows the whole object. The spec must stay as it is.
    pub fn write_through(&self, path: &str, subresource: &str, patched: &Value, updated: &Value) {
        let api = &self.scene.api;
        let entry = discover(self.scene, self.api_version, &format!("{}/{subresource}", self.resource));
        assert_holds(&entry, &json!({"verbs": ["get", "patch", "update"]}));
        let (object, part) = (api.get(path), format!("{path}/{subresource}"));
        assert_holds(&api.get(&part), &json!({"kind": object["kind"], "metadata": {"uid": object.at("metadata.uid")}}));
        let assert_stored = |written: Value, change: &Value| {
            assert_holds(&written, change);
            for read in [api.get(&part), api.get(path)] {
                // Where controllers run, one may already have put its own status in place of ours.
                assert!(read == written || revision(&read) > revision(&written), "{read} is not {written}");
            }
        };
        assert_stored(api.patch(&part, patched), patched);
        assert_stored(try_edit(api, &part, &|object| with(object, updated)).ok(), updated);
        assert_eq!(api.get(path)["spec"], object["spec"]);
    }

    /// Reads, replaces and patches the scale of a new object, whose sample has one replica.
    pub fn scales(&self) -> &Self {
        let (api, path) = (&self.scene.api, self.create(5, "scale"));
        let (scale, replicas) = (format!("{path}/scale"), |count: u8| json!({"spec": {"replicas": count}}));
        assert_holds(&api.get(&scale), &with(replicas(1), &json!({"apiVersion": "autoscaling/v1", "kind": "Scale"})));
        update(api, &scale, &replicas(2));
        assert_holds(&api.get(&path), &replicas(2));
        patch(api, &scale, &replicas(3));
        assert_holds(&api.get(&path), &replicas(3));
        self
    }

    fn patch_in_other_formats(&self, path: &str) {
        for (format, body) in [
            ("strategic-merge-patch", json!({"metadata": {"annotations": {"format": "strategic-merge-patch"}}})),
            ("json-patch", json!([{"op": "replace", "path": "/metadata/annotations/format", "value": "json-patch"}])),
        ] {
            let call = self.scene.api.call("PATCH", path).body(&format!("application/{format}+json"), body.to_string());
            assert_eq!(call.send().ok().annotation("format"), Some(format));
        }
    }

    /// Deletes an object or a collection. Reads and the watch must confirm that the objects at `paths` are gone.
    fn delete(&self, target: &str, paths: &[&String], events: &mut Events) {
        let api = &self.scene.api;
        // Some kinds orphan their dependents by default, which takes a garbage collector.
        api.call("DELETE", target).json(&json!({"propagationPolicy": "Background"})).send().ok();
        for path in paths {
            becomes(|| api.call("GET", path).send().code, 404);
        }
        let deletions = events.filter(|event| event["type"] == "DELETED").take(paths.len());
        let mut deleted: Vec<_> = deletions.map(|event| event["object"].name().to_owned()).collect();
        deleted.sort();
        assert_eq!(deleted, sorted_names(paths));
    }

    #[track_caller]
    fn assert_listed(&self, more: &str, paths: &[&String]) {
        for collection in [&self.collection, &self.everywhere] {
            let query = format!("{collection}{}", self.selecting(more));
            assert_eq!(names(&self.scene.api, &query), sorted_names(paths), "{query}");
        }
    }
}

fn revision(object: &Value) -> u64 {
    object.str_at("metadata.resourceVersion").parse().expect("a version")
}

fn name_in(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

fn sorted_names<'a>(paths: &[&'a String]) -> Vec<&'a str> {
    let mut names: Vec<_> = paths.iter().map(|path| name_in(path)).collect();
    names.sort_unstable();
    names
}

/// Reads on to the event that shows `fields`. Only modifications, such as a controller's, may come before it.
#[track_caller]
fn expect(events: &mut Events, kind: &str, path: &str, fields: &Value) {
    for event in events {
        let object = &event["object"];
        let has_labels = fields.entries_at("metadata.labels").all(|(key, _)| object.label(key).is_some());
        if event["type"] == kind && object.name() == name_in(path) && has_labels {
            return assert_holds(object, fields);
        }
        assert_eq!(event["type"], "MODIFIED", "{event} came before {kind} of {path}");
    }
    panic!("the watch ended before {kind} of {path}");
}
