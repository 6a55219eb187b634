//! The pod groups and their members. A pod can name a group that does not exist, or not yet.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_primitives::{FeatureGates, JsonExt};
use keelson_reconcile::Key;
use keelson_reconcile::views::{PodGroupView, PodView};

use super::chore::GroupCondition;

/// The type of the condition that becomes true, for good, once a group has had its minimum of pods bound.
pub const SCHEDULED: &str = "PodGroupScheduled";

#[derive(Default)]
pub struct Group {
    pub view: Option<Arc<PodGroupView>>,
    /// Its unfinished pods, by uid.
    pub members: BTreeMap<CompactString, Arc<PodView>>,
    /// The last `SCHEDULED` condition that was written, which the cache may not yet show.
    pub reported: Option<GroupCondition>,
}

impl Group {
    pub fn was_scheduled(&self) -> bool {
        self.reported.as_ref().is_some_and(|condition| condition.holds)
    }
}

pub struct Groups {
    /// `None` while groups are switched off, and pods are placed as if they named none.
    gates: Option<FeatureGates>,
    all: HashMap<Key, Group>,
    changed: BTreeSet<Key>,
}

impl Groups {
    pub fn new(gates: &FeatureGates) -> Self {
        let gates = gates.enabled("GenericWorkload").then(|| gates.clone());
        Self { gates, all: HashMap::new(), changed: BTreeSet::new() }
    }

    pub fn key_of(&self, pod: &PodView) -> Option<Key> {
        self.gates.as_ref().and_then(|_| pod.group())
    }

    pub fn get(&self, key: &Key) -> Option<&Group> {
        self.all.get(key)
    }

    pub fn get_mut(&mut self, key: &Key) -> Option<&mut Group> {
        self.all.get_mut(key)
    }

    pub fn view_of(&self, pod: &PodView) -> Option<&Arc<PodGroupView>> {
        self.all.get(&self.key_of(pod)?)?.view.as_ref()
    }

    pub fn are_together(&self, a: &PodView, b: &PodView) -> bool {
        self.key_of(a).is_some_and(|key| Some(key) == b.group())
    }

    /// The priority that counts for a pod: its group's, if that has one.
    pub fn priority(&self, pod: &PodView) -> i32 {
        self.view_of(pod).and_then(|group| group.priority).unwrap_or(pod.needs.priority)
    }

    pub fn lowest_priority(&self) -> Option<i32> {
        self.all.values().filter_map(|group| group.view.as_ref()?.priority).min()
    }

    pub fn note_change(&mut self, member: &PodView) {
        self.changed.extend(self.key_of(member));
    }

    /// Takes the next group that has changed, itself or in a member.
    pub fn next_changed(&mut self) -> Option<Key> {
        self.changed.pop_first()
    }

    pub fn pod_changed(&mut self, old: Option<&Arc<PodView>>, new: Option<&Arc<PodView>>) {
        if let Some(pod) = old
            && let Some(key) = self.key_of(pod)
        {
            self.edit(key, |group| _ = group.members.remove(&pod.meta.uid));
        }
        if let Some(pod) = new.filter(|pod| !pod.is_finished())
            && let Some(key) = self.key_of(pod)
        {
            self.edit(key, |group| _ = group.members.insert(pod.meta.uid.clone(), pod.clone()));
        }
    }

    /// Records a group, without the parts whose gate is off.
    pub fn set(&mut self, key: Key, view: Option<&Arc<PodGroupView>>) {
        let is_off = |gate| self.gates.as_ref().is_none_or(|gates| !gates.enabled(gate));
        let view = view.map(|view| {
            let mut view = PodGroupView::clone(view);
            if is_off("GangScheduling") {
                view.min_count = 0;
            }
            if is_off("TopologyAwareWorkloadScheduling") {
                view.topology_key.clear();
            }
            if is_off("WorkloadAwarePreemption") {
                (view.priority, view.disrupted_whole) = (None, false);
            }
            Arc::new(view)
        });
        self.edit(key, |group| {
            if group.view.as_ref().map(|old| &old.meta.uid) != view.as_ref().map(|new| &new.meta.uid) {
                let mut conditions = view.iter().flat_map(|view| &view.conditions);
                group.reported = conditions.find(|it| it.str_at("type") == SCHEDULED).map(|condition| {
                    GroupCondition::scheduled(condition.str_at("status") == "True", condition.str_at("message"))
                });
            }
            group.view = view;
        });
    }

    fn edit(&mut self, key: Key, edit: impl FnOnce(&mut Group)) {
        let group = self.all.entry(key.clone()).or_default();
        edit(group);
        if group.view.is_none() && group.members.is_empty() {
            self.all.remove(&key);
        }
        self.changed.insert(key);
    }
}
