//! What the Deployment controller does: strategies, scaling, history, pauses and deadlines.

use keelson_e2e::{FakeNodes, MISSING_IMAGE, Scene, app_template, becomes, find_condition, has_condition};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, assert_holds, condition, control_plane, patch, update, with};
use crate::replica_sets::{app_workload, exercise_scale};

const REVISION: &str = "deployment.kubernetes.io/revision";

/// The Deployment `web`, on fake nodes.
struct Web<'a> {
    scene: &'a Scene,
    nodes: FakeNodes<'a>,
    path: String,
}

impl<'a> Web<'a> {
    fn planned(scene: &'a Scene) -> Self {
        Self { scene, nodes: FakeNodes::start(scene, 1), path: scene.path("apps/v1", "deployments/web") }
    }

    fn running(scene: &'a Scene, replicas: u32, spec: Value) -> Self {
        let web = Self::planned(scene);
        web.create("deployments", IMAGE, replicas, spec);
        web.rolled_out(IMAGE);
        web
    }

    fn create(&self, resource: &str, image: &str, replicas: u32, spec: Value) -> Value {
        let object = with(app_workload("web", replicas, self.nodes.pod_spec(image)), &json!({"spec": spec}));
        self.scene.create(&self.scene.path("apps/v1", resource), &object)
    }

    /// Starts from a ReplicaSet with ready pods, for the Deployment to adopt.
    fn with_earlier_set(scene: &'a Scene, replicas: u32) -> Self {
        let web = Self::planned(scene);
        web.create("replicasets", "example.com/earlier:1", replicas, json!({}));
        scene.api.ready_pods(&scene.pods_of("web"), replicas as usize);
        web
    }

    fn change(&self, spec: Value) {
        self.scene.api.patch(&self.path, &json!({"spec": spec}));
    }

    fn set_image(&self, image: &str) {
        self.change(json!({"template": app_template("web", self.nodes.pod_spec(image))}));
    }

    /// Waits until the controller has seen the present spec, and `test` passes.
    fn observed(&self, test: impl Fn(&Value) -> bool) -> Value {
        let is_current = |it: &Value| it.at("status.observedGeneration") == it.at("metadata.generation");
        self.scene.api.wait_for(&self.path, |deployment| is_current(deployment) && test(deployment))
    }

    /// Waits for a complete rollout, whose pods must all have `image`.
    fn rolled_out(&self, image: &str) -> Value {
        let counts = ["replicas", "updatedReplicas", "availableReplicas"];
        let deployment = self.observed(|it| counts.iter().all(|count| it["status"][count] == it["spec"]["replicas"]));
        let pods = self.scene.api.ready_pods(&self.scene.pods_of("web"), deployment.int_at("spec.replicas") as usize);
        assert!(pods.iter().all(|pod| image_of(pod) == image), "{pods:?}");
        assert!(has_condition(&deployment, "Available"));
        deployment
    }

    fn sets(&self) -> Vec<Value> {
        let mut sets = self.scene.api.list(&self.scene.path("apps/v1", "replicasets"));
        sets.sort_by_key(|set| set.annotation(REVISION).map(str::to_owned));
        sets
    }

    /// The size of each ReplicaSet, by revision.
    fn sizes(&self) -> Vec<i64> {
        self.sets().iter().map(|set| set.int_at("spec.replicas")).collect()
    }

    /// Makes a rollout to `OTHER_IMAGE`. Returns how many old and new pods there were after each change to a pod,
    /// of those that pass `counts`.
    fn watch_rollout(&self, replicas: usize, counts: impl Fn(&Value) -> bool) -> Vec<(usize, usize)> {
        let before = self.scene.api.get(&self.scene.core("pods"));
        let watch = format!("pods?watch=1&resourceVersion={}", before.str_at("metadata.resourceVersion"));
        let events = self.scene.api.call("GET", &self.scene.core(&watch)).events();
        self.set_image(OTHER_IMAGE);
        let (mut pods, mut history) = (before.items_at("items").to_vec(), Vec::new());
        for event in events {
            pods.retain(|pod| pod.name() != event["object"].name());
            pods.extend((event["type"] != "DELETED").then(|| event["object"].clone()));
            let count = |image| pods.iter().filter(|pod| image_of(pod) == image && counts(pod)).count();
            history.push((count(IMAGE), count(OTHER_IMAGE)));
            if history.last() == Some(&(0, replicas)) {
                break;
            }
        }
        self.rolled_out(OTHER_IMAGE);
        history
    }
}

fn image_of(pod: &Value) -> &str {
    pod.items_at("spec.containers")[0].str_at("image")
}

fn progress(deployment: &Value) -> &str {
    find_condition(deployment, "Progressing").map_or("", |condition| condition.str_at("reason"))
}

fn pace(surge: u32, unavailable: u32) -> Value {
    json!({"strategy": {"rollingUpdate": {"maxSurge": surge, "maxUnavailable": unavailable}}})
}

/// Covers: RollingUpdateDeployment should delete old pods and create new ones
#[test]
fn a_rolling_update_keeps_enough_pods_ready() {
    let scene = control_plane();
    let web = Web::running(&scene, 3, pace(1, 0));
    let serving = web.watch_rollout(3, |pod| has_condition(pod, "Ready") && !pod.has("metadata.deletionTimestamp"));
    assert!(serving.iter().all(|(old, new)| (3..=4).contains(&(old + new))), "{serving:?}");
    assert_eq!(web.sizes(), [0, 3]);
    assert_eq!(web.observed(|_| true).annotation(REVISION), Some("2"));
}

/// Covers: RecreateDeployment should delete old pods and create new ones
#[test]
fn recreate_never_runs_old_and_new_pods_together() {
    let scene = control_plane();
    let web = Web::running(&scene, 3, json!({"strategy": {"type": "Recreate"}}));
    let alive = web.watch_rollout(3, |pod| matches!(pod.str_at("status.phase"), "Pending" | "Running"));
    assert!(alive.iter().all(|(old, new)| *old == 0 || *new == 0), "{alive:?}");
}

/// Covers: deployment should delete old replica sets
#[test]
fn history_is_kept_to_its_limit() {
    let scene = control_plane();
    let web = Web::with_earlier_set(&scene, 1);
    web.create("deployments", IMAGE, 1, json!({"revisionHistoryLimit": 0}));
    web.rolled_out(IMAGE);
    becomes(|| web.sizes(), [1]);

    web.change(json!({"revisionHistoryLimit": 1}));
    for image in [OTHER_IMAGE, "example.com/pause:3"] {
        web.set_image(image);
        web.rolled_out(image);
    }
    let revisions = || web.sets().iter().map(|set| set.annotation(REVISION).unwrap().to_owned()).collect::<Vec<_>>();
    becomes(revisions, ["2", "3"]);
}

/// Covers: deployment should support rollover
#[test]
fn a_stuck_rollout_gives_way_to_the_next() {
    let scene = control_plane();
    let web = Web::with_earlier_set(&scene, 1);
    web.create("deployments", MISSING_IMAGE, 1, pace(1, 0));
    web.observed(|deployment| deployment.int_at("status.replicas") == 2);
    assert_eq!(web.sizes(), [1, 1]);
    web.set_image(OTHER_IMAGE);
    web.rolled_out(OTHER_IMAGE);
    assert_eq!(web.sizes(), [0, 0, 1]);
}

/// Covers: deployment should support proportional scaling
#[test]
fn scaling_in_mid_rollout_keeps_the_proportions() {
    let scene = control_plane();
    let web = Web::running(&scene, 10, pace(3, 2));
    web.set_image(MISSING_IMAGE);
    becomes(|| web.sizes(), [8, 5]);
    web.observed(|deployment| deployment.int_at("status.replicas") == 13);
    web.change(json!({"replicas": 30}));
    becomes(|| web.sizes(), [20, 13]);
}

/// Covers: Deployment should have a working scale subresource
#[test]
fn the_scale_subresource_changes_the_number_of_pods() {
    let scene = control_plane();
    let web = Web::running(&scene, 1, json!({}));
    exercise_scale(&scene, &web.path, "web");
}

/// Covers: should run the lifecycle of a Deployment
#[test]
fn a_deployment_lives_and_takes_its_pods_with_it() {
    let scene = control_plane();
    let (api, web) = (&scene.api, Web::running(&scene, 2, json!({})));
    let template = app_template("web", web.nodes.pod_spec(OTHER_IMAGE));
    let spec = json!({"replicas": 1, "template": template});
    patch(api, &web.path, &json!({"metadata": {"labels": {"stage": "patched"}}, "spec": spec}));
    web.rolled_out(OTHER_IMAGE);
    update(api, &web.path, &json!({"metadata": {"labels": {"stage": "updated"}}, "spec": {"replicas": 3}}));
    web.rolled_out(OTHER_IMAGE);

    let status = format!("{}/status", web.path);
    assert_holds(&api.get(&status), &json!({"status": {"readyReplicas": 3}}));
    patch(api, &status, &condition("Patched"));
    api.delete(&scene.path("apps/v1", "deployments?labelSelector=stage%3Dupdated"));
    api.wait_until_gone(&web.path);
    api.ready_pods(&scene.pods_of("web"), 0);
}

#[test]
fn a_paused_deployment_scales_but_does_not_roll() {
    let scene = control_plane();
    let web = Web::running(&scene, 1, json!({}));
    web.change(json!({"paused": true}));
    web.set_image(OTHER_IMAGE);
    web.change(json!({"replicas": 2}));
    web.observed(|deployment| progress(deployment) == "DeploymentPaused" && deployment["status"]["readyReplicas"] == 2);
    assert_eq!(web.sizes(), [2]);
    web.change(json!({"paused": false}));
    web.rolled_out(OTHER_IMAGE);
}

#[test]
fn a_rollout_that_misses_its_deadline_says_so_and_can_be_undone() {
    let scene = control_plane();
    let web = Web::running(&scene, 1, json!({}));
    web.change(json!({"progressDeadlineSeconds": 1}));
    web.set_image(MISSING_IMAGE);
    let late = web.observed(|deployment| progress(deployment) == "ProgressDeadlineExceeded");
    assert!(has_condition(&late, "Available") && !has_condition(&late, "Progressing"));

    web.set_image(IMAGE);
    web.rolled_out(IMAGE);
    let undone = web.observed(|deployment| progress(deployment) == "NewReplicaSetAvailable");
    assert_eq!((undone.annotation(REVISION), web.sizes()), (Some("3"), vec![0, 1]));
}
