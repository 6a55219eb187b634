//! A node, with what the pods on it have taken.

use std::sync::Arc;

use keelson_reconcile::views::{NodeView, PodView};
use keelson_rules::{HostPort, PodNeeds, Resources};

/// What is taken on a node, by pods that run there and by those being bound to it.
#[derive(Default)]
pub struct Usage {
    pub requested: Resources,
    pub assumed_milli_cpu: i64,
    pub assumed_memory: i64,
    pub ports: Vec<HostPort>,
}

impl Usage {
    fn add(&mut self, pod: &PodNeeds) {
        self.requested.add(&pod.requests);
        self.assumed_milli_cpu = self.assumed_milli_cpu.wrapping_add(pod.assumed_milli_cpu);
        self.assumed_memory = self.assumed_memory.wrapping_add(pod.assumed_memory);
        self.ports.extend(&pod.host_ports);
    }

    fn remove(&mut self, pod: &PodNeeds) {
        self.requested.subtract(&pod.requests);
        self.assumed_milli_cpu = self.assumed_milli_cpu.wrapping_sub(pod.assumed_milli_cpu);
        self.assumed_memory = self.assumed_memory.wrapping_sub(pod.assumed_memory);
        for port in &pod.host_ports {
            if let Some(position) = self.ports.iter().position(|used| used == port) {
                self.ports.swap_remove(position);
            }
        }
        // Sums saturate, so a pod with an absurd request could otherwise leave a remainder for good.
        if self.requested.pods == 0 {
            *self = Self::default();
        }
    }
}

/// What filters and scores see of a node.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub view: &'a NodeView,
    pub usage: &'a Usage,
    /// Those that are bound, being bound, or on trial.
    pub pods: &'a [Arc<PodView>],
}

/// A place for one node name. Pods can name a node that does not exist, or not yet.
#[derive(Default)]
pub struct Slot {
    pub view: Option<Arc<NodeView>>,
    usage: Usage,
    pods: Vec<Arc<PodView>>,
}

impl Slot {
    pub fn node(&self) -> Option<Node<'_>> {
        self.view.as_deref().map(|view| Node { view, usage: &self.usage, pods: &self.pods })
    }

    pub fn is_unused(&self) -> bool {
        self.view.is_none() && self.pods.is_empty()
    }

    pub fn add(&mut self, pod: &Arc<PodView>) {
        self.usage.add(&pod.needs);
        self.pods.push(pod.clone());
    }

    /// Returns the version of the pod that was here.
    pub fn remove(&mut self, pod: &PodView) -> Option<Arc<PodView>> {
        let position = self.position(pod)?;
        let pod = self.pods.swap_remove(position);
        self.usage.remove(&pod.needs);
        Some(pod)
    }

    /// Replaces a pod with a version that has the same needs.
    pub fn refresh(&mut self, pod: &Arc<PodView>) {
        if let Some(position) = self.position(pod) {
            self.pods[position] = pod.clone();
        }
    }

    /// The newest pods are the likeliest to change, so the search starts with them.
    fn position(&self, pod: &PodView) -> Option<usize> {
        self.pods.iter().rposition(|resident| resident.meta.uid == pod.meta.uid)
    }
}
