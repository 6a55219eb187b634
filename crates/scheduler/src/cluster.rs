//! All nodes and their usage, and the choice of one for a pod.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use compact_str::CompactString;
use keelson_rules::PodNeeds;

use crate::filters;
use crate::node::{Node, Slot};
use crate::ranking::Ranking;

/// So many kinds of pod can arrive interleaved before each costs a pass over all nodes.
const RANKINGS_KEPT: usize = 16;

pub struct Cluster {
    slots: Vec<Slot>,
    by_name: HashMap<CompactString, usize>,
    vacant: Vec<usize>,
    /// The most recently used first.
    rankings: VecDeque<Ranking>,
    random: fastrand::Rng,
}

impl Cluster {
    /// `seed` decides between equally good nodes.
    pub fn new(seed: u64) -> Self {
        let (slots, by_name, vacant, rankings) = Default::default();
        Self { slots, by_name, vacant, rankings, random: fastrand::Rng::with_seed(seed) }
    }

    pub fn node(&self, name: &str) -> Option<Node<'_>> {
        self.slots[*self.by_name.get(name)?].node()
    }

    /// Changes a node, or what is taken on it.
    pub fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Slot)) {
        let index = self.by_name.get(name).copied().unwrap_or_else(|| self.add_slot(name));
        let slot = &mut self.slots[index];
        edit(slot);
        if slot.view.is_none() && slot.usage.requested.pods == 0 {
            self.by_name.remove(name);
            self.vacant.push(index);
        }
        self.rankings.iter_mut().for_each(|ranking| ranking.note_change(index));
    }

    /// The name of the best node for a pod, or why there is none.
    pub fn choose(&mut self, needs: &Arc<PodNeeds>) -> Result<CompactString, String> {
        let kept = self.rankings.iter().position(|ranking| ranking.needs == *needs);
        let kept = kept.and_then(|position| self.rankings.remove(position));
        let mut ranking = kept.unwrap_or_else(|| Ranking::new(needs.clone(), &self.slots, self.random.fork()));
        let best = ranking.best(&self.slots).and_then(|index| self.slots[index].node());
        self.rankings.truncate(RANKINGS_KEPT - 1);
        self.rankings.push_front(ranking);
        best.map(|node| node.view.meta.name.clone())
            .ok_or_else(|| filters::explain(needs, self.slots.iter().filter_map(Slot::node)))
    }

    fn add_slot(&mut self, name: &str) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(Slot::default());
            self.slots.len() - 1
        });
        self.by_name.insert(name.into(), index);
        index
    }
}
