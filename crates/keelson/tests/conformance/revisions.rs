//! ControllerRevisions, and what the tests of the workloads that keep them share.

use keelson_e2e::{FakeNodes, Scene, app_template, becomes};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, control_plane, patch, update, with};

/// A StatefulSet or DaemonSet whose pods have its name as the label `app`.
pub struct Workload<'a> {
    scene: &'a Scene,
    name: &'a str,
    pub path: String,
}

impl<'a> Workload<'a> {
    #[track_caller]
    pub fn create(scene: &'a Scene, resource: &str, name: &'a str, spec: Value) -> Self {
        let collection = scene.path("apps/v1", resource);
        let spec = with(spec, &json!({"selector": {"matchLabels": {"app": name}}}));
        scene.api.create(&collection, &json!({"metadata": {"name": name}, "spec": spec}));
        Self { scene, name, path: format!("{collection}/{name}") }
    }

    #[track_caller]
    pub fn change(&self, spec: Value) {
        self.scene.api.patch(&self.path, &json!({"spec": spec}));
    }

    #[track_caller]
    pub fn set_image(&self, image: &str) {
        self.change(json!({"template": {"spec": {"containers": [{"name": "main", "image": image}]}}}));
    }

    /// Waits for a status of the present spec that has these counts, and returns it.
    #[track_caller]
    pub fn reaches(&self, counts: Value) -> Value {
        let mut object = self.scene.api.wait_for(&self.path, |object| {
            let status = &object["status"];
            status["observedGeneration"] == object["metadata"]["generation"]
                && counts.entries_at("").all(|(field, count)| *count == status.int_at(field))
        });
        object["status"].take()
    }

    /// Its pods, by name.
    #[track_caller]
    pub fn pods(&self) -> Vec<Value> {
        self.scene.api.list(&self.scene.pods_of(self.name))
    }

    #[track_caller]
    pub fn images(&self) -> Vec<String> {
        self.pods().iter().map(|pod| pod["spec"]["containers"][0].str_at("image").to_owned()).collect()
    }

    #[track_caller]
    pub fn uids(&self) -> Vec<Value> {
        self.pods().iter().map(|pod| pod["metadata"]["uid"].clone()).collect()
    }

    #[track_caller]
    fn revisions(&self) -> Vec<Value> {
        let query = format!("controllerrevisions?labelSelector=app%3D{}", self.name);
        self.scene.api.list(&self.scene.path("apps/v1", &query))
    }

    /// The numbers of its revisions, sorted.
    #[track_caller]
    pub fn revision_numbers(&self) -> Vec<i64> {
        let mut numbers: Vec<_> = self.revisions().iter().map(|revision| revision.int_at("revision")).collect();
        numbers.sort_unstable();
        numbers
    }
}

fn daemon<'a>(scene: &'a Scene, nodes: &FakeNodes) -> Workload<'a> {
    let template = app_template("agent", nodes.pod_spec(IMAGE));
    let set = Workload::create(scene, "daemonsets", "agent", json!({"template": template}));
    set.reaches(json!({"numberAvailable": 1}));
    set
}

/// Covers: should manage the lifecycle of a ControllerRevision
#[test]
fn a_revision_can_be_edited_copied_and_deleted() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let (set, api) = (daemon(&scene, &nodes), &scene.api);
    let collection = scene.path("apps/v1", "controllerrevisions");
    assert_eq!(set.revision_numbers(), [1]);
    let first = format!("{collection}/{}", set.revisions()[0].name());
    let original = patch(api, &first, &json!({"metadata": {"labels": {"edit": "patched"}}}));

    let labels = json!({"app": "agent", "controller-revision-hash": "copy"});
    let metadata =
        json!({"name": "copy", "labels": labels, "ownerReferences": original["metadata"]["ownerReferences"]});
    api.create(&collection, &json!({"metadata": metadata, "data": original["data"], "revision": 2}));
    assert_eq!(set.revision_numbers(), [1, 2]);
    api.delete(&first);
    assert_eq!(set.revision_numbers(), [2]);
    update(api, &format!("{collection}/copy"), &json!({"metadata": {"labels": {"edit": "updated"}}}));

    set.set_image(OTHER_IMAGE);
    becomes(|| set.revision_numbers(), [2, 3]);
    api.delete(&format!("{collection}?labelSelector=edit%3Dupdated"));
    assert_eq!(set.revision_numbers(), [3]);
}

#[test]
fn history_is_limited_and_its_data_undoes_a_change() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = daemon(&scene, &nodes);
    set.change(json!({"revisionHistoryLimit": 1}));
    for image in [OTHER_IMAGE, "example.com/pause:3"] {
        set.set_image(image);
        set.reaches(json!({"numberAvailable": 1, "updatedNumberScheduled": 1}));
    }
    becomes(|| set.revision_numbers(), [2, 3]);

    let previous = set.revisions().into_iter().find(|revision| revision["revision"] == 2).expect("revision 2");
    let undo = scene.api.call("PATCH", &set.path);
    undo.body("application/strategic-merge-patch+json", previous["data"].to_string()).send().ok();
    becomes(|| set.images(), [OTHER_IMAGE]);
    assert_eq!(set.revision_numbers(), [3, 4]);
}
