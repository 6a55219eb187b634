//! Pods of higher priority displace those of lower priority.

use keelson_e2e::{FakeNodes, Scene, app_template, find_condition, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{IMAGE, assert_holds, control_plane, names};

/// Creates a PriorityClass, and returns its name.
fn class(scene: &Scene, value: i64) -> String {
    let name = format!("{}-{value}", scene.namespace);
    scene.create("/apis/scheduling.k8s.io/v1/priorityclasses", &json!({"metadata": {"name": name}, "value": value}));
    name
}

fn spec(nodes: &FakeNodes, class: &str, cpu: &str) -> Value {
    let mut spec = nodes.pod_spec(IMAGE);
    spec["priorityClassName"] = class.into();
    spec["containers"][0]["resources"] = json!({"requests": {"cpu": cpu}});
    spec
}

/// Creates a pod, and returns its node once it is ready.
fn run(scene: &Scene, pods: &str, metadata: Value, spec: Value) -> String {
    // Upstream's admission learns of a new class a little late.
    let pod = json!({"metadata": metadata, "spec": spec});
    until("the pod to be admitted", || (scene.api.call("POST", pods).json(&pod).send().code == 201).then_some(()));
    scene.api.wait_for_condition(&format!("{pods}/{}", pod.name()), "Ready").str_at("spec.nodeName").to_owned()
}

/// Fills two nodes with one pod of low priority and three of medium. Returns the node of the first.
fn fill(scene: &Scene, nodes: &FakeNodes) -> String {
    let (low, medium, pods) = (class(scene, 1), class(scene, 100), scene.core("pods"));
    let node = run(scene, &pods, json!({"name": "low"}), spec(nodes, &low, "2"));
    for name in ["a", "b", "c"] {
        run(scene, &pods, json!({"name": name}), spec(nodes, &medium, "2"));
    }
    node
}

/// Covers: SchedulerPreemption [Serial] validates basic preemption works
#[test]
fn the_pod_of_lowest_priority_makes_room() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 2);
    let (freed, pods) = (fill(&scene, &nodes), scene.core("pods"));
    assert_eq!(run(&scene, &pods, json!({"name": "high"}), spec(&nodes, &class(&scene, 1000), "2")), freed);
    assert_eq!(names(&scene.api, &pods), ["a", "b", "c", "high"]);
    let events = scene.core("events?fieldSelector=reason%3DPreempted");
    let event = until("an event", || scene.api.list(&events).pop());
    assert_eq!(event["involvedObject"]["name"], "low");
}

/// Covers: SchedulerPreemption [Serial] validates lower priority pod preemption by critical pod
#[test]
fn a_critical_pod_preempts() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 2);
    let (freed, system) = (fill(&scene, &nodes), "/api/v1/namespaces/kube-system/pods");
    let path = format!("{system}/{}", scene.namespace);
    scene.adopt(path.clone());
    let critical = spec(&nodes, "system-cluster-critical", "2");
    assert_eq!(run(&scene, system, json!({"name": scene.namespace}), critical), freed);
    assert_eq!(names(&scene.api, &scene.core("pods")), ["a", "b", "c"]);
    scene.api.delete(&path);
    scene.api.wait_until_gone(&path);
}

/// Covers: SchedulerPreemption [Serial] validates pod disruption condition is added to the preempted pod
#[test]
fn a_victim_is_told_why() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let (pods, victim) = (scene.core("pods"), scene.core("pods/victim"));
    let held = json!({"name": "victim", "finalizers": ["example.com/held"]});
    run(&scene, &pods, held, spec(&nodes, &class(&scene, 1), "4"));
    run(&scene, &pods, json!({"name": "high"}), spec(&nodes, &class(&scene, 1000), "4"));

    let preempted = scene.api.wait_for(&victim, |pod| pod.has("metadata.deletionTimestamp"));
    let condition = find_condition(&preempted, "DisruptionTarget").expect("a condition");
    assert_holds(condition, &json!({"status": "True", "reason": "PreemptionByScheduler"}));
    scene.api.patch(&victim, &json!({"metadata": {"finalizers": null}}));
    scene.api.wait_until_gone(&victim);
}

/// Covers: SchedulerPreemption [Serial] PreemptionExecutionPath runs ReplicaSets to verify preemption running path
#[test]
fn replica_sets_lose_no_more_pods_than_needed() {
    let scene = control_plane();
    let nodes = FakeNodes::start(&scene, 1);
    let sets = [("p1", 1, "800m"), ("p2", 2, "1200m"), ("p3", 3, "1800m")];
    let first_pods = sets.map(|(app, priority, cpu)| {
        let template = app_template(app, spec(&nodes, &class(&scene, priority), cpu));
        let spec = json!({"replicas": 1, "selector": {"matchLabels": {"app": app}}, "template": template});
        scene.api.create(&scene.path("apps/v1", "replicasets"), &json!({"metadata": {"name": app}, "spec": spec}));
        scene.api.ready_pods(&scene.pods_of(app), 1)[0].name().to_owned()
    });
    run(&scene, &scene.core("pods"), json!({"name": "p4"}), spec(&nodes, &class(&scene, 4), "2"));

    for ((app, ..), first) in sets.iter().zip(first_pods) {
        let pod = until("one replica", || <[Value; 1]>::try_from(scene.api.list(&scene.pods_of(app))).ok());
        let survives = *app == "p3";
        assert_eq!((pod[0].name() == first, pod[0].has("spec.nodeName")), (survives, survives), "{app}");
    }
}
