//! Scenarios for the planner, played against an API server in miniature.

mod gangs;
mod placement;
mod preemption;

use std::collections::BTreeMap;

use keelson_reconcile::views::{PodPhase, Unscheduled};
use serde_json::{Value, json};

use super::chore::Task;
use super::*;
use crate::SCHEDULER_NAME;

struct World {
    planner: Planner,
    nodes: BTreeMap<String, Arc<NodeView>>,
    pods: BTreeMap<String, Arc<PodView>>,
}

impl World {
    fn new() -> Self {
        Self { planner: Planner::new(&Config::default(), 1), nodes: BTreeMap::new(), pods: BTreeMap::new() }
    }

    /// Adds or replaces a node. `fields` may hold `labels`, `allocatable`, and those of the spec.
    fn node(&mut self, name: &str, fields: Value) -> &mut Self {
        let mut allocatable = json!({"cpu": "2", "memory": "4Gi", "pods": "10"});
        allocatable.as_object_mut().unwrap().extend(fields["allocatable"].as_object().cloned().unwrap_or_default());
        let metadata = json!({"name": name, "labels": fields["labels"]});
        let node = json!({"metadata": metadata, "spec": fields, "status": {"allocatable": allocatable}});
        let node = Arc::new(serde_json::from_value(node).unwrap());
        let old = self.nodes.insert(name.into(), Arc::clone(&node));
        self.planner.node_changed(old.as_ref(), Some(&node));
        self
    }

    fn pod(&mut self, name: &str, mut spec: Value) -> &mut Self {
        spec.as_object_mut().unwrap().entry("schedulerName").or_insert(SCHEDULER_NAME.into());
        let pod = json!({"metadata": {"name": name, "uid": name}, "spec": spec});
        self.put(serde_json::from_str(&pod.to_string()).unwrap())
    }

    fn put(&mut self, pod: PodView) -> &mut Self {
        let pod = Arc::new(pod);
        let old = self.pods.insert(pod.meta.name.to_string(), pod.clone());
        self.planner.pod_changed(old.as_ref(), Some(&pod));
        self
    }

    fn delete(&mut self, name: &str) -> &mut Self {
        self.planner.pod_changed(self.pods.remove(name).as_ref(), None);
        self
    }

    fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.planner.next_action()).collect()
    }

    fn apply(&mut self, action: &Action) -> String {
        let subject = match action {
            Action::Chore(Chore { task: Task::Evict(victim), .. }) => &victim.pod,
            _ => action.pod(),
        };
        let mut pod = PodView::clone(&self.pods[subject.meta.name.as_str()]);
        let line = match action {
            Action::Bind { node, .. } => {
                pod.node_name = node.clone();
                format!("{} on {node}", pod.meta.name)
            }
            Action::Explain { message, nominated, .. } => {
                pod.nominated_node = nominated.clone().map(Box::new);
                pod.unscheduled =
                    Some(Box::new(Unscheduled { reason: "Unschedulable".into(), message: message.to_string() }));
                format!("{}: {}", pod.meta.name, message.split(" preemption: ").next().unwrap())
            }
            Action::Chore(Chore { task: Task::Evict(_), .. }) => {
                pod.meta.deletion = Some(pod.meta.created);
                format!("evict {}", pod.meta.name)
            }
            Action::Chore(Chore { task: Task::Report(group, condition), .. }) => {
                return format!("{} {}={}", group.meta.name, condition.kind, condition.holds);
            }
        };
        self.put(pod);
        line
    }

    /// Carries out and describes every action that is due. The cache sees none until all are planned.
    fn settle(&mut self) -> String {
        let lines: Vec<_> = self.actions().iter().map(|action| self.apply(action)).collect();
        assert!(self.actions().is_empty(), "the planner reacts to its own writes");
        lines.join("; ")
    }
}

fn requesting(requests: Value) -> Value {
    json!({"containers": [{"resources": {"requests": requests}}]})
}

fn cpu(amount: &str) -> Value {
    requesting(json!({"cpu": amount}))
}

fn tainted(effect: &str) -> Value {
    json!({"taints": [{"key": "gpu", "effect": effect}]})
}

#[test]
fn each_filter_gives_its_reason() {
    let any_taint = json!({"tolerations": [{"operator": "Exists"}]});
    let port = |number: u16| json!({"containers": [{"ports": [{"containerPort": 80, "hostPort": number}]}]});
    let gpu = requesting(json!({"a.io/gpu": "1"}));
    #[rustfmt::skip]
    let cases = [
        (json!({}),                               cpu("2"),  None),
        (json!({}),                               cpu("2001m"), Some("1 Insufficient cpu")),
        (json!({}),                               requesting(json!({"cpu": "3", "memory": "5Gi"})), Some("1 Insufficient cpu, 1 Insufficient memory")),
        (json!({"allocatable": {"pods": "1"}}),   json!({}), Some("1 Too many pods")),
        (json!({}),                               gpu.clone(), Some("1 Insufficient a.io/gpu")),
        (json!({"allocatable": {"a.io/gpu": "1"}}), gpu,     None),
        (json!({"unschedulable": true}),          cpu("9"),  Some("1 node(s) were unschedulable")),
        (json!({"unschedulable": true}),          any_taint.clone(), None),
        (tainted("NoSchedule"),                   json!({}), Some("1 node(s) had untolerated taint(s)")),
        (tainted("NoExecute"),                    any_taint, None),
        (tainted("PreferNoSchedule"),             json!({}), None),
        (json!({}),                               json!({"nodeSelector": {"disk": "ssd"}}), Some("1 node(s) didn't match Pod's node affinity/selector")),
        (json!({}),                               port(80),  Some("1 node(s) didn't have free ports for the requested pod ports")),
        (json!({}),                               port(81),  None),
        (json!({}),                               json!({"resourceClaims": [{}]}), Some("this scheduler does not support resource claims yet")),
        (json!({}),                               json!({"topologySpreadConstraints": [{"whenUnsatisfiable": "ScheduleAnyway"}]}), None),
    ];
    for (node, pod, reason) in cases {
        let mut resident = port(80);
        resident["nodeName"] = "a".into();
        let outcome = World::new().pod("resident", resident).node("a", node).pod("x", pod).settle();
        assert_eq!(outcome, reason.map_or("x on a".into(), |reason| format!("x: 0/1 nodes are available: {reason}.")));
    }
}

#[test]
fn scores_pick_the_better_node() {
    let ssd = json!({"matchExpressions": [{"key": "disk", "operator": "Exists"}]});
    let preferences = json!([{"weight": 1, "preference": ssd}]);
    let prefers_ssd =
        json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}});
    let size = |cpu: &str, memory: &str| json!({"allocatable": {"cpu": cpu, "memory": memory}});
    #[rustfmt::skip]
    let cases = [
        ("more room",             json!({}),                   size("8", "16Gi"), cpu("1")),
        ("better balance",        size("1", "1Ti"),            size("2", "2Gi"),  requesting(json!({"cpu": "1", "memory": "1Gi"}))),
        ("no soft taint",         tainted("PreferNoSchedule"), size("1", "1Gi"),  json!({})),
        ("affinity outdoes room", size("64", "1Ti"),           json!({"labels": {"disk": "ssd"}}), prefers_ssd),
    ];
    for (rule, worse, better, pod) in cases {
        assert_eq!(World::new().node("a", worse).node("b", better).pod("x", pod).settle(), "x on b", "{rule}");
    }
}

#[test]
fn identical_pods_spread_evenly() {
    let mut world = World::new();
    ["a", "b", "c"]
        .iter()
        .for_each(|name| _ = world.node(name, json!({"allocatable": {"cpu": "999", "memory": "9Ti"}})));
    (0..9).for_each(|i| _ = world.pod(&format!("p{i}"), json!({"containers": [{}]})));
    let outcome = world.settle();
    assert_eq!(["on a", "on b", "on c"].map(|node| outcome.matches(node).count()), [3; 3]);
}

#[test]
fn priority_goes_first_and_room_is_held_while_binding() {
    let mut urgent = cpu("2");
    urgent["priority"] = 1.into();
    let outcome = World::new().node("a", json!({})).pod("x", cpu("2")).pod("urgent", urgent).settle();
    assert_eq!(outcome, "urgent on a; x: 0/1 nodes are available: 1 Insufficient cpu.");
}

#[test]
fn a_waiting_pod_moves_on_the_change_that_helps() {
    let mut world = World::new();
    assert_eq!(world.pod("x", cpu("2")).settle(), "x: no nodes available to schedule pods");
    assert_eq!(world.node("a", tainted("NoSchedule")).settle(), "");
    assert!(world.planner.has_outdated_explanations());
    world.planner.refresh_explanations();
    assert_eq!(world.settle(), "x: 0/1 nodes are available: 1 node(s) had untolerated taint(s).");
    assert_eq!(world.node("a", json!({})).settle(), "x on a");

    world.pod("y", cpu("2")).pod("z", cpu("2")).settle();
    assert_eq!(world.delete("x").settle(), "y on a");
    let finished = PodView { phase: PodPhase::Succeeded, ..PodView::clone(&world.pods["y"]) };
    assert_eq!(world.put(finished).settle(), "z on a");
}

#[test]
fn gated_and_foreign_pods_are_left_alone() {
    let mut world = World::new();
    world.node("a", json!({})).pod("x", json!({"schedulingGates": [{"name": "g"}]}));
    assert_eq!(world.pod("y", json!({"schedulerName": "other"})).settle(), "");
    assert_eq!(world.pod("x", json!({})).settle(), "x on a");
}

#[test]
fn with_late_and_failed_binds_no_node_overflows_and_no_pod_waits_needlessly() {
    for seed in 0..30 {
        let (mut random, mut world, mut in_flight) = (fastrand::Rng::with_seed(seed), World::new(), Vec::new());
        let spare = |world: &World, node: &str| {
            let residents = world.pods.values().filter(|pod| pod.node_name == node);
            2000 - residents.map(|pod| pod.needs.requests.milli_cpu).sum::<i64>()
        };
        for step in 0..150 {
            match random.u8(0..10) {
                0 => _ = world.node(&format!("n{}", random.u8(0..4)), json!({})),
                1..4 => _ = world.pod(&format!("p{step}"), cpu(["500m", "900m", "2"][random.usize(0..3)])),
                4 => _ = world.delete(&format!("p{}", random.usize(0..=step))),
                5..7 => in_flight.extend(world.planner.next_action()),
                _ if in_flight.is_empty() => {}
                outcome => {
                    let action: Action = in_flight.swap_remove(random.usize(..in_flight.len()));
                    if outcome == 7 || !world.pods.contains_key(action.pod().meta.name.as_str()) {
                        world.planner.retry(&action);
                    } else {
                        world.apply(&action);
                    }
                }
            }
            assert!(world.nodes.keys().all(|node| spare(&world, node) >= 0), "seed {seed}, step {step}");
        }
        in_flight.iter().for_each(|action| world.planner.retry(action));
        world.settle();
        for pod in world.pods.values().filter(|pod| pod.node_name.is_empty()) {
            assert!(pod.unscheduled.is_some(), "seed {seed}");
            assert!(world.nodes.keys().all(|node| spare(&world, node) < pod.needs.requests.milli_cpu), "seed {seed}");
        }
    }
}
