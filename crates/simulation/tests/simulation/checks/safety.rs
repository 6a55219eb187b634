//! The promises that hold at every revision, whatever fails.

use std::collections::{HashMap, HashSet};

use keelson_e2e::find_condition;
use keelson_primitives::JsonExt;
use serde_json::Value;

use super::{Verdict, desired_healthy, free_millicores, gang_size, is_healthy, pods_of, require};
use crate::history::{Change, State};
use crate::workloads::{gang_of, is_finished};

/// Replays `changes`, and stops at the first that breaks a promise.
pub fn history(changes: &[Change]) -> Verdict {
    let mut replay = Replay::default();
    changes.iter().try_for_each(|change| {
        let revision = change.object.str_at("metadata.resourceVersion");
        replay.step(change).map_err(|fault| format!("at revision {revision}, {fault}"))
    })
}

#[derive(Default)]
struct Replay {
    state: State,
    /// The pods that each gang has ever had.
    members: HashMap<String, HashSet<String>>,
    /// For each StatefulSet and ordinal, the uid of the pod that started and has not been reported to have stopped.
    ordinals: HashMap<(String, String), String>,
    /// For each workload, the healthy pods that it lost other than by eviction.
    other_losses: HashMap<String, i64>,
}

impl Replay {
    fn step(&mut self, change: &Change) -> Verdict {
        let (old, pod) = (self.state.apply(change), &*change.object);
        if pod.str_at("kind") != "Pod" {
            return Ok(());
        }
        self.members.entry(gang_of(pod).to_owned()).or_default().insert(pod.name().to_owned());
        if pod.has("spec.nodeName") && old.as_ref().is_none_or(|old| !old.has("spec.nodeName")) {
            self.node_has_room(pod)?;
            self.gang_is_whole(pod)?;
        }
        if old.is_some_and(|old| is_healthy(&old)) && (change.is_removal || !is_healthy(pod)) {
            self.budget_allows_loss(pod)?;
        }
        self.ordinal_runs_once(pod)
    }

    fn node_has_room(&self, pod: &Value) -> Verdict {
        let name = pod.str_at("spec.nodeName");
        let free = self.state.get("Node", name).map_or(-1, |node| free_millicores(&self.state, node));
        require(free >= 0, || format!("{} overcommits the node {name} by {}m", pod.name(), -free))
    }

    /// Members are bound one by one. That the others follow shows only at rest.
    fn gang_is_whole(&self, pod: &Value) -> Verdict {
        let (gang, members) = (gang_of(pod), self.members[gang_of(pod)].len() as i64);
        require(gang_size(&self.state, gang).is_none_or(|size| members >= size), || {
            format!("{} is bound while its gang has only {members} members", pod.name())
        })
    }

    /// A budget's status may not yet show a pod that was lost in another way, and no eviction can know of that.
    fn budget_allows_loss(&mut self, pod: &Value) -> Verdict {
        let app = pod.label("app").unwrap_or_default();
        let other_losses = self.other_losses.entry(app.to_owned()).or_default();
        if find_condition(pod, "DisruptionTarget").is_none_or(|target| target["reason"] != "EvictionByEvictionAPI") {
            *other_losses += 1;
            return Ok(());
        }
        let Some(budget) = self.state.get("PodDisruptionBudget", app) else { return Ok(()) };
        let healthy = pods_of(&self.state, app).filter(|pod| is_healthy(pod)).count() as i64;
        let desired = desired_healthy(&self.state, budget);
        require(healthy + *other_losses >= desired, || {
            format!("evicting {} breaks its budget: {healthy} pods are healthy, not {desired}", pod.name())
        })
    }

    /// A pod that is removed before its kubelet has stopped it goes on running.
    fn ordinal_runs_once(&mut self, pod: &Value) -> Verdict {
        let Some(ordinal) = pod.label("apps.kubernetes.io/pod-index") else { return Ok(()) };
        let (set, uid) = (pod.label("app").unwrap_or_default(), pod.str_at("metadata.uid"));
        let key = (set.to_owned(), ordinal.to_owned());
        if pod.str_at("status.phase") == "Running" {
            let runner = self.ordinals.entry(key).or_insert_with(|| uid.to_owned());
            return require(runner == uid, || format!("ordinal {ordinal} of {set} runs twice"));
        }
        if is_finished(pod) && self.ordinals.get(&key).is_some_and(|runner| runner == uid) {
            self.ordinals.remove(&key);
        }
        Ok(())
    }
}
