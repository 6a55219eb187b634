//! Nodes, and kubelets that take a random while to start, finish and end their pods.

use std::time::Duration;

use keelson_e2e::{has_condition, is_ready, ready_node, running};
use keelson_primitives::{JsonExt, time};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::dice::Dice;
use crate::history::{Change, History};
use crate::server::Admin;
use crate::workloads::{PODS, is_finished, is_terminating};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(20);
const LONGEST_REACTION: Duration = Duration::from_millis(1500);

#[derive(Clone)]
pub struct Kubelets {
    admin: Admin,
    dice: Dice,
}

impl Kubelets {
    /// Starts the record of `history`, which is also how the kubelets hear of changes.
    pub async fn start(admin: &Admin, history: &History, dice: Dice) -> Self {
        let kubelets = Self { admin: admin.clone(), dice };
        let listening = kubelets.clone();
        history.record(admin, move |change| listening.react(change)).await;
        kubelets
    }

    pub async fn add_node(&self, name: &'static str, cores: u32) {
        let mut node = ready_node(name);
        node.set_at("status.capacity.cpu", cores.to_string());
        node.set_at("status.allocatable.cpu", cores.to_string());
        self.admin.send("POST", "/api/v1/nodes", &node).await;
        self.admin.send("POST", LEASES, &json!({"metadata": {"name": name}})).await;
        let admin = self.admin.clone();
        tokio::spawn(async move {
            loop {
                let renewal = json!({"spec": {"holderIdentity": name, "renewTime": time::now_micro()}});
                admin.send("PATCH", &format!("{LEASES}/{name}"), &renewal).await;
                sleep(HEARTBEAT_PERIOD).await;
            }
        });
    }

    /// Each write names the version that prompted it. If that is outdated, the newer one prompts a write of its own.
    fn react(&self, change: &Change) {
        let write = match change.object.str_at("kind") {
            _ if change.is_removal => None,
            "Pod" if change.object.has("spec.nodeName") => self.next_write(&change.object),
            "Node" if !has_condition(&change.object, "Ready") => {
                let name = change.object.name();
                let status = json!({"status": {"conditions": ready_node(name).at("status.conditions")}});
                Some(("PATCH", format!("/api/v1/nodes/{name}/status"), status))
            }
            _ => None,
        };
        let Some((method, path, body)) = write else { return };
        let (admin, delay) = (self.admin.clone(), self.dice.up_to(LONGEST_REACTION));
        tokio::spawn(async move {
            sleep(delay).await;
            admin.send(method, &path, &body).await;
        });
    }

    fn next_write(&self, pod: &Value) -> Option<(&'static str, String, Value)> {
        let path = format!("{PODS}/{}", pod.name());
        let ended = |phase: &str| {
            let mut pod = running(pod.clone(), false);
            let exit = json!({"exitCode": i32::from(phase == "Failed"), "finishedAt": time::now()});
            for container in pod.items_at_mut("status.containerStatuses") {
                container["state"] = json!({"terminated": exit});
            }
            pod.set_at("status.phase", phase);
            pod
        };
        let next = if is_finished(pod) {
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": pod.at("metadata.uid")}});
            return (pod.int_at("metadata.deletionGracePeriodSeconds") > 0).then_some(("DELETE", path, options));
        } else if is_terminating(pod) {
            ended("Failed")
        } else if !is_ready(pod) {
            running(pod.clone(), true)
        } else if pod.str_at("spec.restartPolicy") == "Never" {
            ended(if self.dice.percent(15) { "Failed" } else { "Succeeded" })
        } else {
            return None;
        };
        Some(("PUT", format!("{path}/status"), next))
    }
}
