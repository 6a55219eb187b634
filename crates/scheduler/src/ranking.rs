//! The nodes that fit one kind of pod, best first, kept up to date as nodes change.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use keelson_rules::PodNeeds;

use crate::filters;
use crate::node::Slot;
use crate::scores::Measures;

/// Greater is better: the score, then fewer pods (small pods barely move a score), then chance. Last is the slot.
type Rank = (i64, Reverse<i64>, u32, usize);

/// Lets identical pods share one pass over the nodes: after the first, each costs only the nodes that changed.
pub struct Ranking {
    pub needs: Arc<PodNeeds>,
    /// By slot; `None` where the pod does not fit.
    entries: Vec<Option<(Measures, Rank)>>,
    order: BTreeSet<Rank>,
    maxima: Measures,
    changed: BTreeSet<usize>,
    random: fastrand::Rng,
}

impl Ranking {
    pub fn new(needs: Arc<PodNeeds>, slots: &[Slot], random: fastrand::Rng) -> Self {
        let (order, changed) = Default::default();
        let mut ranking = Self { needs, entries: Vec::new(), order, maxima: Measures::default(), changed, random };
        ranking.rank_all(slots);
        ranking
    }

    pub fn note_change(&mut self, slot: usize) {
        self.changed.insert(slot);
    }

    /// The slot of the best node, if the pod fits any.
    pub fn best(&mut self, slots: &[Slot]) -> Option<usize> {
        self.entries.resize(slots.len(), None);
        while let Some(slot) = self.changed.pop_first() {
            let (old, new) = (self.entries[slot], self.measure(&slots[slot]));
            if self.maxima.may_move(old.unzip().0.unwrap_or_default(), new.unwrap_or_default()) {
                self.rank_all(slots);
                break;
            }
            if let Some((_, rank)) = old {
                self.order.remove(&rank);
            }
            self.entries[slot] = new.map(|measures| self.entry(measures, slots, slot));
            self.order.extend(self.entries[slot].unzip().1);
        }
        self.order.last().map(|(.., slot)| *slot)
    }

    fn rank_all(&mut self, slots: &[Slot]) {
        let measures: Vec<_> = slots.iter().map(|slot| self.measure(slot)).collect();
        self.maxima = measures.iter().flatten().copied().fold(Measures::default(), Measures::greatest);
        let entries = measures.into_iter().enumerate().map(|(slot, measures)| Some(self.entry(measures?, slots, slot)));
        self.entries = entries.collect();
        self.order = self.entries.iter().flatten().map(|(_, rank)| *rank).collect();
        self.changed.clear();
    }

    fn measure(&self, slot: &Slot) -> Option<Measures> {
        slot.node().filter(|node| filters::fits(&self.needs, *node)).map(|node| Measures::of(&self.needs, node))
    }

    fn entry(&mut self, measures: Measures, slots: &[Slot], slot: usize) -> (Measures, Rank) {
        let pods = slots[slot].usage.requested.pods;
        (measures, (measures.score(&self.maxima), Reverse(pods), self.random.u32(..), slot))
    }
}
