//! Scenarios for the volume plugins, on two nodes `a` and `b` that are each in a zone of their name.

use keelson_primitives::JsonExt;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::config::Config;
use crate::planner::Action;

const ZONE: &str = "topology.kubernetes.io/zone";

struct World(Planner);

fn view<V: DeserializeOwned>(name: &str, mut object: Value) -> Arc<V> {
    object.set_at("metadata.name", name);
    object.set_at("metadata.uid", name);
    Arc::new(serde_json::from_str(&object.to_string()).unwrap())
}

fn in_zone(zone: &str) -> Value {
    json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]}})
}

impl World {
    fn new() -> Self {
        let mut planner = Planner::new(&Config::default(), 1);
        planner.cluster.extend(Box::<Volumes>::default());
        for name in ["a", "b"] {
            let node = json!({"metadata": {"labels": {ZONE: name}}, "status": {"allocatable": {"pods": "9"}}});
            planner.node_changed(None, Some(&view(name, node)));
        }
        let only_b = json!([{"matchLabelExpressions": [{"key": ZONE, "values": ["b"]}]}]);
        for (name, provisioner, allowed) in [("static", "", json!([])), ("any", "d", json!([])), ("b", "d", only_b)] {
            let class = json!({"provisioner": provisioner, "volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": allowed});
            changed(&mut planner, |known| &mut known.classes, None, Some(&view(name, class)));
        }
        Self(planner)
    }

    fn claim(&mut self, name: &str, spec: Value) -> &mut Self {
        let mut claim = json!({"metadata": {"namespace": "ns"}});
        if spec.has("volumeName") {
            claim["metadata"]["annotations"] = json!({ClaimView::BIND_COMPLETED: "yes"});
        }
        claim["spec"] = spec;
        claim_changed(&mut self.0, None, Some(&view(name, claim)));
        self
    }

    fn volume(&mut self, name: &str, mut volume: Value) -> &mut Self {
        volume.set_at("status.phase", "Available");
        volume.set_at("spec.storageClassName", "static");
        volume_changed(&mut self.0, None, Some(&view(name, volume)));
        self
    }

    fn pod(&mut self, name: &str, node: &str, volume: &Value) -> &mut Self {
        let spec = json!({"schedulerName": "default-scheduler", "nodeName": node, "volumes": [volume]});
        self.0.pod_changed(None, Some(&view(name, json!({"metadata": {"namespace": "ns"}, "spec": spec}))));
        self
    }

    fn user(&mut self, name: &str, node: &str, claim: &str) -> &mut Self {
        self.pod(name, node, &json!({"persistentVolumeClaim": {"claimName": claim}}))
    }

    #[track_caller]
    fn says(&mut self, expected: &str) -> &mut Self {
        let said = std::iter::from_fn(|| self.0.next_action()).filter_map(|action| match action {
            Action::Bind { pod, node, .. } => Some(format!("{} on {node}", pod.meta.name)),
            Action::Explain { message, .. } => Some(message.to_string()),
            Action::Chore(_) => None,
        });
        let said = said.collect::<Vec<_>>().join("; ");
        assert!(said.contains(expected), "{said}");
        self
    }
}

#[test]
fn a_pod_follows_its_claim_until_that_is_bound() {
    let mut world = World::new();
    world.user("x", "", "c").says("available: persistentvolumeclaim \"c\" not found");
    world.claim("c", json!({})).says("pod has unbound immediate PersistentVolumeClaims");
    world.claim("c", json!({"volumeName": "v"})).says("bound to non-existent pv(s)");
    world
        .volume("v", json!({"spec": {"nodeAffinity": in_zone("c")}}))
        .says("2 node(s) didn't match PersistentVolume's");
    world.volume("v", json!({"metadata": {"labels": {ZONE: "c"}}})).says("2 node(s) had no available volume zone");
    world.volume("v", json!({"metadata": {"labels": {ZONE: "c__b"}}})).says("x on b");
}

#[test]
fn a_volume_is_promised_to_one_claim_and_a_claim_to_one_volume() {
    let (mut world, late) = (World::new(), json!({"storageClassName": "static"}));
    world.claim("c", late.clone()).claim("d", late).volume("v", json!({"spec": {"nodeAffinity": in_zone("b")}}));
    world.user("x", "", "c").says("x on b");
    world.user("y", "", "d").says("2 node(s) didn't find available persistent volumes to bind");
    world.volume("w", json!({"spec": {"nodeAffinity": in_zone("a")}})).says("y on a");
    world.volume("spare", json!({})).user("z", "", "c").says("z on b");
}

#[test]
fn a_volume_is_provisioned_where_its_class_and_driver_allow() {
    let mut world = World::new();
    world.claim("c", json!({"storageClassName": "b"})).user("x", "", "c").says("x on b");
    let driver = view("d", json!({"spec": {"storageCapacity": true}}));
    changed(&mut world.0, |known| &mut known.drivers, None, Some(&driver));
    world
        .claim("d", json!({"storageClassName": "any"}))
        .user("y", "", "d")
        .says("2 node(s) did not have enough free storage");
    let room = json!({"storageClassName": "any", "capacity": "1Gi", "nodeTopology": {"matchLabels": {ZONE: "b"}}});
    changed(&mut world.0, |known| &mut known.capacities, None, Some(&view("room", room)));
    world.says("y on b").user("z", "", "d").says("z on b");
}

#[test]
fn what_cannot_be_shared_is_not() {
    let mut world = World::new();
    world.volume("v", json!({})).claim("c", json!({"volumeName": "v", "accessModes": ["ReadWriteOncePod"]}));
    world
        .user("x", "a", "c")
        .user("y", "", "c")
        .says("2 node(s) unavailable due to PersistentVolumeClaim with ReadWriteOncePod");
    let disk = |read_only: bool| json!({"iscsi": {"iqn": "one", "readOnly": read_only}});
    world.pod("reader", "a", &disk(true)).pod("writer", "b", &disk(false));
    world.pod("p", "", &disk(true)).says("p on a");
    world.pod("q", "", &disk(false)).says("2 node(s) had no available disk");
}

#[test]
fn a_driver_limits_the_distinct_volumes_of_a_node() {
    let mut world = World::new();
    for (node, count) in [("a", 0), ("b", 1)] {
        let limits = view(node, json!({"spec": {"drivers": [{"name": "d", "allocatable": {"count": count}}]}}));
        changed(&mut world.0, |known| &mut known.limits, None, Some(&limits));
    }
    world
        .volume("v", json!({"spec": {"csi": {"driver": "d", "volumeHandle": "v"}}}))
        .claim("c", json!({"volumeName": "v"}));
    world.user("x", "", "c").says("x on b").user("y", "", "c").says("y on b");
    world.claim("d", json!({"storageClassName": "any"})).user("z", "", "d").says("2 node(s) exceed max volume count");
}
