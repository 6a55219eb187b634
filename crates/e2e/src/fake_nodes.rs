//! Nodes that exist only in the API, and a kubelet that pretends to run their pods.

use std::collections::BTreeSet;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use keelson_primitives::{JsonExt, time};
use serde_json::{Value, json};

use crate::{Api, Scene};

/// An image whose pods run but never become ready.
pub const UNREADY_IMAGE: &str = "example.com/unready:1";
/// An image whose pods the fake kubelet leaves `Pending`, for the test to give them a status.
pub const MISSING_IMAGE: &str = "example.com/missing:1";

/// The label and taint that set one scene's nodes apart from the rest of a cluster.
const SCENE_KEY: &str = "e2e.example.com/scene";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const POLL_PERIOD: Duration = Duration::from_millis(40);
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(2);

/// Ready nodes of 4 cores, 8 GiB and 110 pods. Their kubelet starts each pending pod once, and ends deleted ones.
pub struct FakeNodes<'a> {
    scene: &'a Scene,
    /// In the order in which they were added.
    pub names: Vec<String>,
    alive: Arc<Mutex<BTreeSet<String>>>,
    kubelet: Option<(Sender<()>, JoinHandle<()>)>,
}

impl<'a> FakeNodes<'a> {
    #[track_caller]
    pub fn start(scene: &'a Scene, count: usize) -> Self {
        let alive = Arc::new(Mutex::new(BTreeSet::new()));
        let (stop, stopped) = mpsc::channel();
        let mut kubelet = Kubelet { api: scene.api.clone(), last_heartbeat: Instant::now(), addresses_used: 0 };
        let served = alive.clone();
        let thread = thread::spawn(move || {
            while stopped.recv_timeout(POLL_PERIOD) == Err(RecvTimeoutError::Timeout) {
                kubelet.serve(&served.lock().expect("a test that has not failed"));
            }
        });
        let mut nodes = Self { scene, names: Vec::new(), alive, kubelet: Some((stop, thread)) };
        for _ in 0..count {
            nodes.add(|_| ());
        }
        nodes
    }

    /// Adds a node, which `edit` may change first. Returns its name once pods can be scheduled to it.
    #[track_caller]
    pub fn add(&mut self, edit: impl FnOnce(&mut Value)) -> String {
        let (api, scene) = (&self.scene.api, &self.scene.namespace);
        let name = format!("{scene}-{}", self.names.len());
        let mut node = ready_node(&name);
        node["metadata"]["labels"][SCENE_KEY] = json!(scene);
        node["spec"]["taints"] = json!([{"key": SCENE_KEY, "value": scene, "effect": "NoSchedule"}]);
        edit(&mut node);
        self.scene.create("/api/v1/nodes", &node);
        let spec = json!({"holderIdentity": name, "leaseDurationSeconds": 40, "renewTime": time::now_micro()});
        self.scene.create(LEASES, &json!({"metadata": {"name": name}, "spec": spec}));
        // Admission has added a not-ready taint. Not every cluster has a controller that takes it off.
        api.patch(&format!("/api/v1/nodes/{name}"), &json!({"spec": {"taints": node["spec"]["taints"]}}));
        self.alive.lock().expect("a kubelet").insert(name.clone());
        self.names.push(name.clone());
        name
    }

    /// Ends the heartbeats of a node and all work on its pods, as when it loses power.
    pub fn silence(&self, name: &str) {
        self.alive.lock().expect("a kubelet").remove(name);
    }

    /// The spec of a pod that can run on these nodes and no others.
    pub fn pod_spec(&self, image: &str) -> Value {
        json!({
            "containers": [{"name": "main", "image": image}],
            "nodeSelector": {SCENE_KEY: self.scene.namespace},
            "tolerations": [{"key": SCENE_KEY, "operator": "Exists"}],
        })
    }
}

impl Drop for FakeNodes<'_> {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.kubelet.take() {
            drop(stop);
            assert!(thread.join().is_ok() || thread::panicking(), "the fake kubelet failed");
        }
    }
}

/// A Node as a healthy kubelet registers it.
pub fn ready_node(name: &str) -> Value {
    let (room, now) = (json!({"cpu": "4", "memory": "8Gi", "pods": "110"}), time::now());
    let ready = json!({"type": "Ready", "status": "True", "lastHeartbeatTime": now, "lastTransitionTime": now});
    json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, "kubernetes.io/os": "linux"}},
        "status": {"capacity": room, "allocatable": room, "conditions": [ready]},
    })
}

/// `pod` with the status that a kubelet gives it once its containers run.
pub fn running(mut pod: Value, is_ready: bool) -> Value {
    let now = time::now();
    let containers = pod.items_at("spec.containers").iter().map(|container| {
        json!({
            "name": container["name"], "image": container["image"], "imageID": "", "restartCount": 0,
            "ready": is_ready, "started": true, "state": {"running": {"startedAt": now}},
        })
    });
    let containers: Vec<_> = containers.collect();
    let own = [("Initialized", true), ("ContainersReady", is_ready), ("Ready", is_ready)];
    let mut conditions = pod.items_at("status.conditions").to_vec();
    conditions.retain(|condition| own.iter().all(|(kind, _)| condition["type"] != *kind));
    conditions.extend(own.map(
        |(kind, holds)| json!({"type": kind, "status": if holds { "True" } else { "False" }, "lastTransitionTime": now}),
    ));
    let status = &mut pod["status"];
    (status["phase"], status["startTime"]) = (json!("Running"), json!(now));
    (status["conditions"], status["containerStatuses"]) = (json!(conditions), json!(containers));
    pod
}

struct Kubelet {
    api: Api,
    last_heartbeat: Instant,
    addresses_used: u32,
}

impl Kubelet {
    /// A write that loses a race is not retried: the next round sees what is left to do.
    fn serve(&mut self, nodes: &BTreeSet<String>) {
        if self.last_heartbeat.elapsed() >= HEARTBEAT_PERIOD {
            self.last_heartbeat = Instant::now();
            let renewal = json!({"spec": {"renewTime": time::now_micro()}}).to_string();
            for node in nodes {
                let call = self.api.call("PATCH", &format!("{LEASES}/{node}"));
                call.body("application/merge-patch+json", renewal.clone()).send();
            }
        }
        let pods = self.api.list("/api/v1/pods?fieldSelector=spec.nodeName!%3D");
        for pod in pods.into_iter().filter(|pod| nodes.contains(pod.str_at("spec.nodeName"))) {
            let path = format!("/api/v1/namespaces/{}/pods/{}", pod.str_at("metadata.namespace"), pod.name());
            let has_image = |image: &str| pod.items_at("spec.containers").iter().any(|c| c["image"] == image);
            if pod["metadata"]["deletionTimestamp"].is_string() {
                if pod["metadata"]["deletionGracePeriodSeconds"] != 0 {
                    self.end(&path, pod);
                }
            } else if pod["status"]["phase"] == "Pending" && !has_image(MISSING_IMAGE) {
                let is_ready = !has_image(UNREADY_IMAGE);
                self.start(&path, running(pod, is_ready));
            }
        }
    }

    fn start(&mut self, path: &str, mut pod: Value) {
        self.addresses_used += 1;
        let address = std::net::Ipv4Addr::from_bits(0x0a63_0000 + self.addresses_used).to_string();
        (pod["status"]["podIP"], pod["status"]["podIPs"]) = (json!(address), json!([{"ip": address}]));
        self.api.call("PUT", &format!("{path}/status")).json(&pod).send();
    }

    /// A kubelet reports a final phase before it lets a pod go, and the Job controller waits for that.
    fn end(&self, path: &str, mut pod: Value) {
        if matches!(pod.str_at("status.phase"), "Pending" | "Running") {
            pod = running(pod, false);
            pod["status"]["phase"] = json!("Failed");
            if self.api.call("PUT", &format!("{path}/status")).json(&pod).send().code != 200 {
                return;
            }
        }
        let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod["metadata"]["uid"]}});
        self.api.call("DELETE", path).json(&options).send();
    }
}
