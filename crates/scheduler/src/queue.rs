//! The pods that wait for a node, in sets of identical pods.
//!
//! When one pod of a set fits nowhere, none does. The set then sleeps until a change could help it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use keelson_primitives::time::Timestamp;
use keelson_reconcile::views::PodView;
use keelson_rules::PodNeeds;

/// A pod's place in line: by priority, then age, then the order of arrival.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(Reverse<i32>, Timestamp, u64);

impl Ticket {
    pub fn new(pod: &PodView, arrival: u64) -> Self {
        Self(Reverse(pod.needs.priority), pod.meta.created, arrival)
    }
}

type Line = BTreeMap<Ticket, Arc<PodView>>;

#[derive(Default)]
struct Set {
    pods: Line,
    /// Why its pods last fitted nowhere.
    explanation: Arc<str>,
    /// Its key in `Queue::awake`, unless it sleeps.
    awake_as: Option<Ticket>,
}

impl Set {
    fn sleep(&mut self, awake: &mut Line) {
        if let Some(ticket) = self.awake_as.take() {
            awake.remove(&ticket);
        }
    }

    fn wake(&mut self, awake: &mut Line) {
        self.sleep(awake);
        if let Some((ticket, pod)) = self.pods.first_key_value() {
            awake.insert(*ticket, pod.clone());
            self.awake_as = Some(*ticket);
        }
    }
}

#[derive(Default)]
pub struct Queue {
    sets: HashMap<Arc<PodNeeds>, Set>,
    /// The first pod of each set that may fit somewhere.
    awake: Line,
    /// Pods whose status may not give their set's explanation.
    untold: Line,
}

impl Queue {
    pub fn is_empty(&self) -> bool {
        self.sets.is_empty()
    }

    /// Adds a pod. Its set wakes, so that the pod gets an explanation that is true now.
    pub fn insert(&mut self, ticket: Ticket, pod: &Arc<PodView>) {
        let set = self.sets.entry(pod.needs.clone()).or_default();
        set.pods.insert(ticket, pod.clone());
        set.wake(&mut self.awake);
        self.untold.insert(ticket, pod.clone());
    }

    /// Replaces a pod with a later version of itself.
    pub fn update(&mut self, ticket: Ticket, old: &PodNeeds, pod: &Arc<PodView>) {
        match self.sets.get_mut(old) {
            // Most updates are our own explanations coming back, and must not cost a pass over the nodes.
            Some(set) if set.awake_as.is_none() && *old == *pod.needs => {
                set.pods.insert(ticket, pod.clone());
                self.untold.insert(ticket, pod.clone());
            }
            _ => {
                self.remove(ticket, old);
                self.insert(ticket, pod);
            }
        }
    }

    pub fn remove(&mut self, ticket: Ticket, needs: &PodNeeds) {
        self.untold.remove(&ticket);
        let Some(set) = self.sets.get_mut(needs) else { return };
        set.pods.remove(&ticket);
        if set.awake_as == Some(ticket) {
            set.wake(&mut self.awake);
        }
        if set.pods.is_empty() {
            self.sets.remove(needs);
        }
    }

    /// The foremost pod that may fit somewhere.
    pub fn first(&self) -> Option<(Ticket, Arc<PodView>)> {
        self.awake.first_key_value().map(|(ticket, pod)| (*ticket, pod.clone()))
    }

    /// Puts a set to sleep.
    pub fn park(&mut self, needs: &PodNeeds, explanation: String) {
        let Some(set) = self.sets.get_mut(needs) else { return };
        set.sleep(&mut self.awake);
        if *set.explanation != explanation {
            set.explanation = explanation.into();
            self.untold.extend(set.pods.clone());
        }
    }

    /// Wakes the sleeping sets that `helped` selects.
    pub fn wake(&mut self, helped: impl Fn(&PodNeeds) -> bool) {
        let sleeping = self.sets.iter_mut().filter(|(needs, set)| set.awake_as.is_none() && helped(needs));
        sleeping.for_each(|(_, set)| set.wake(&mut self.awake));
    }

    /// The next pod whose status lacks its explanation. Call it only while every set sleeps.
    pub fn next_untold(&mut self) -> Option<(Arc<PodView>, Arc<str>)> {
        std::iter::from_fn(|| self.untold.pop_first()).find_map(|(_, pod)| {
            let explanation = &self.sets.get(&pod.needs)?.explanation;
            let told = pod.unscheduled.as_ref().is_some_and(|condition| condition.message == **explanation);
            (!told).then(|| (pod, explanation.clone()))
        })
    }
}
