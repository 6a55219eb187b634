//! What the StatefulSet controller does.

use keelson_e2e::{FakeNodes, MISSING_IMAGE, Scene, UNREADY_IMAGE, app_template, becomes, is_ready, running};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, OTHER_IMAGE, assert_holds, control_plane, names, try_edit, with};
use crate::revisions::Workload;

/// Creates the set `db` of three pods.
fn create<'a>(scene: &'a Scene, pod: Value, spec: Value) -> Workload<'a> {
    let base = json!({"replicas": 3, "serviceName": "db", "template": app_template("db", pod)});
    Workload::create(scene, "statefulsets", "db", with(base, &spec))
}

fn pod_path(scene: &Scene, ordinal: usize) -> String {
    scene.core(&format!("pods/db-{ordinal}"))
}

/// Changes the readiness of a pod, once it runs.
fn set_ready(scene: &Scene, ordinal: usize, ready: bool) {
    let path = pod_path(scene, ordinal);
    scene.api.wait_for(&path, |pod| pod["status"]["phase"] == "Running");
    try_edit(&scene.api, &format!("{path}/status"), &|pod| running(pod, ready)).ok();
}

/// The next `count` creations and removals of pods that `act` leads to, as `+NAME` and `-NAME`.
fn comings_and_goings(scene: &Scene, count: usize, act: impl FnOnce()) -> String {
    let pods = scene.pods_of("db");
    let since = scene.api.get(&pods).str_at("metadata.resourceVersion").to_owned();
    let events = scene.api.call("GET", &format!("{pods}&watch=true&resourceVersion={since}")).events();
    act();
    let steps = events.filter_map(|event| match event.str_at("type") {
        "ADDED" => Some(format!("+{}", event["object"].name())),
        "DELETED" => Some(format!("-{}", event["object"].name())),
        _ => None,
    });
    steps.take(count).collect::<Vec<_>>().join(" ")
}

/// Covers: Scaling should happen in predictable order and halt if any stateful pod is unhealthy
#[test]
fn scaling_is_ordered_and_halts_at_an_unready_pod() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = create(&scene, nodes.pod_spec(UNREADY_IMAGE), json!({}));
    let staying = || {
        let pods = set.pods();
        pods.iter().filter(|pod| !pod.has("metadata.deletionTimestamp")).map(|pod| pod.name().to_owned()).collect()
    };
    for ordinal in 0..3 {
        set.reaches(json!({"replicas": ordinal + 1, "readyReplicas": ordinal}));
        let present: Vec<String> = staying();
        assert_eq!(present, ["db-0", "db-1", "db-2"][..=ordinal]);
        set_ready(&scene, ordinal, true);
    }
    (0..3).for_each(|ordinal| set_ready(&scene, ordinal, false));
    set.reaches(json!({"replicas": 3, "readyReplicas": 0}));
    set.change(json!({"replicas": 0}));
    set.reaches(json!({"replicas": 3}));
    assert_eq!(staying(), ["db-0", "db-1", "db-2"]);
    // The last pod goes as soon as it is the only unready one.
    let recover = || (0..2).for_each(|ordinal| set_ready(&scene, ordinal, true));
    assert_eq!(comings_and_goings(&scene, 3, recover), "-db-2 -db-1 -db-0");
}

/// Covers: Burst scaling should run to completion even with unhealthy pods
#[test]
fn parallel_scaling_ignores_unready_pods() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = create(&scene, nodes.pod_spec(UNREADY_IMAGE), json!({"replicas": 1, "podManagementPolicy": "Parallel"}));
    for replicas in [1, 3, 0] {
        set.change(json!({"replicas": replicas}));
        set.reaches(json!({"replicas": replicas, "readyReplicas": 0}));
        assert_eq!(names(&scene.api, &scene.pods_of("db")), ["db-0", "db-1", "db-2"][..replicas]);
    }
}

/// Covers: Should recreate evicted statefulset
#[test]
fn a_failed_pod_is_replaced() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    create(&scene, nodes.pod_spec(MISSING_IMAGE), json!({"replicas": 1}));
    let path = pod_path(&scene, 0);
    let first = scene.api.wait_for(&path, |pod| pod.has("spec.nodeName"));
    scene.api.patch(&format!("{path}/status"), &json!({"status": {"phase": "Failed", "reason": "Evicted"}}));
    scene.api.wait_for(&path, |pod| pod["metadata"]["uid"] != first["metadata"]["uid"] && pod.has("spec.nodeName"));
    try_edit(&scene.api, &format!("{path}/status"), &|pod| running(pod, true)).ok();
    assert_holds(&scene.api.get(&path), &json!({"spec": {"hostname": "db-0", "subdomain": "db"}}));
}

/// Covers: should perform rolling updates and roll backs of template modifications
#[test]
fn updates_roll_from_the_top_and_a_rollback_reuses_its_revision() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({}));
    let rolled_out = json!({"readyReplicas": 3, "currentReplicas": 3, "updatedReplicas": 3});
    let mut revisions = vec![set.reaches(rolled_out.clone())["currentRevision"].clone()];
    for image in [OTHER_IMAGE, IMAGE] {
        assert_eq!(comings_and_goings(&scene, 6, || set.set_image(image)), "-db-2 +db-2 -db-1 +db-1 -db-0 +db-0");
        let status = set.reaches(rolled_out.clone());
        assert_eq!(status["currentRevision"], status["updateRevision"]);
        assert_eq!(set.images(), [image; 3]);
        assert!(
            set.pods().iter().all(|pod| pod.label("controller-revision-hash") == status["updateRevision"].as_str())
        );
        revisions.push(status["currentRevision"].clone());
    }
    assert!(revisions[0] != revisions[1] && revisions[0] == revisions[2], "{revisions:?}");
    assert_eq!(set.revision_numbers(), [2, 3]);
}

/// Covers: should perform canary updates and phased rolling updates of template modifications
#[test]
fn a_partition_holds_back_lower_ordinals() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let partition = |at: usize| json!({"updateStrategy": {"rollingUpdate": {"partition": at}}});
    let set = create(&scene, nodes.pod_spec(IMAGE), partition(3));
    set.reaches(json!({"readyReplicas": 3}));
    set.set_image(OTHER_IMAGE);
    for held in (0..=3).rev() {
        set.change(partition(held));
        let status = set.reaches(json!({"readyReplicas": 3, "updatedReplicas": 3 - held}));
        assert_eq!(status["currentRevision"] == status["updateRevision"], held == 0);
        let expected = [vec![IMAGE; held], vec![OTHER_IMAGE; 3 - held]].concat();
        assert_eq!(set.images(), expected);
        for path in [0, 2].map(|ordinal| pod_path(&scene, ordinal)) {
            let old = scene.api.delete(&path);
            scene.api.wait_for(&path, |pod| pod["metadata"]["uid"] != old["metadata"]["uid"] && is_ready(pod));
        }
        assert_eq!(set.images(), expected);
    }
}

#[test]
fn claims_follow_the_retention_policy() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let claim = json!({"metadata": {"name": "data"}, "spec": {
        "storageClassName": scene.namespace, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}},
    }});
    let spec = json!({"podManagementPolicy": "Parallel", "ordinals": {"start": 5}, "volumeClaimTemplates": [claim]});
    let set = create(&scene, nodes.pod_spec(IMAGE), spec);
    let claims = || names(&scene.api, &scene.core("persistentvolumeclaims?labelSelector=app%3Ddb"));
    set.reaches(json!({"replicas": 3}));
    set.change(json!({"replicas": 2}));
    set.reaches(json!({"replicas": 2}));
    assert_eq!(claims(), ["data-db-5", "data-db-6", "data-db-7"]);

    let policy = json!({"whenScaled": "Delete", "whenDeleted": "Delete"});
    set.change(json!({"replicas": 1, "persistentVolumeClaimRetentionPolicy": policy}));
    becomes(claims, ["data-db-5", "data-db-7"]);
    set.reaches(json!({"replicas": 1}));
    scene.api.delete(&set.path);
    becomes(claims, ["data-db-7"]);
}

#[test]
fn a_new_set_adopts_orphans_without_restarting_them() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let set = create(&scene, nodes.pod_spec(IMAGE), json!({}));
    set.reaches(json!({"readyReplicas": 3}));
    let before = set.uids();
    scene.api.delete(&format!("{}?propagationPolicy=Orphan", set.path));
    scene.api.wait_until_gone(&set.path);
    create(&scene, nodes.pod_spec(IMAGE), json!({})).reaches(json!({"readyReplicas": 3, "updatedReplicas": 3}));
    assert_eq!((set.uids(), set.revision_numbers()), (before, vec![1]));
}
