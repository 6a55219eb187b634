//! A node, with what the pods on it have taken.

use std::sync::Arc;

use keelson_reconcile::views::NodeView;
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
    pub fn add(&mut self, pod: &PodNeeds) {
        self.requested.add(&pod.requests);
        self.assumed_milli_cpu = self.assumed_milli_cpu.wrapping_add(pod.assumed_milli_cpu);
        self.assumed_memory = self.assumed_memory.wrapping_add(pod.assumed_memory);
        self.ports.extend(&pod.host_ports);
    }

    pub fn remove(&mut self, pod: &PodNeeds) {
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
}

/// A place for one node name. Pods can name a node that does not exist, or not yet.
#[derive(Default)]
pub struct Slot {
    pub view: Option<Arc<NodeView>>,
    pub usage: Usage,
}

impl Slot {
    pub fn node(&self) -> Option<Node<'_>> {
        self.view.as_deref().map(|view| Node { view, usage: &self.usage })
    }
}
