//! The nodes that fit one kind of pod, kept in order as pods come and go.
//!
//! Some marks are relative to other nodes, and one pod moves the counts of a whole zone. So nodes that agree in all
//! such measures form a class, ordered by the remaining marks, and a choice compares only the best of each class.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use keelson_rules::PodNeeds;

use crate::filters;
use crate::node::{Node, Slot};
use crate::profile::Profile;
use crate::relations::{Candidate, Position, Relations};
use crate::scores::{self, Images, Preferences};

type Class = (Preferences, Box<[Position]>);

/// Greater is better: the score, then fewer pods (small pods barely move a score), then chance. Last is the slot.
type Rank = (i64, Reverse<i64>, u32, usize);

/// Lets identical pods share one pass over the nodes: after the first, each costs only the nodes that changed.
pub struct Ranking {
    needs: Arc<PodNeeds>,
    profile: Arc<Profile>,
    images: Images,
    /// By slot; `None` where the node, seen by itself, cannot take the pod.
    entries: Vec<Option<(Arc<Class>, Rank)>>,
    classes: BTreeMap<Arc<Class>, BTreeSet<Rank>>,
    changed: BTreeSet<usize>,
    random: fastrand::Rng,
}

impl Ranking {
    pub fn new(needs: Arc<PodNeeds>, profile: Arc<Profile>, slots: &[Slot], random: fastrand::Rng) -> Self {
        let (images, entries) = (Images::of(&needs, slots), vec![None; slots.len()]);
        Self { needs, profile, images, entries, classes: BTreeMap::new(), changed: (0..slots.len()).collect(), random }
    }

    /// Notes that the pods on a node have changed.
    pub fn note_change(&mut self, slot: usize) {
        // A slot that is newer than this ranking has no node.
        if slot < self.entries.len() {
            self.changed.insert(slot);
        }
    }

    /// The slot of the best node that fits and that `allowed` accepts.
    pub fn best(&mut self, slots: &[Slot], relations: &Relations, allowed: &dyn Fn(Node) -> bool) -> Option<usize> {
        for slot in std::mem::take(&mut self.changed) {
            self.withdraw(slot);
            if let Some(node) = slots[slot].node() {
                self.enter(slot, node, relations);
            }
        }
        let (mut leaders, mut candidates) = (Vec::new(), Vec::new());
        for (class, ranks) in &self.classes {
            if ranks.last().is_some_and(|(.., slot)| relations.check(*slot).is_ok())
                && let Some(rank) = ranks.iter().rev().find(|(.., slot)| slots[*slot].node().is_some_and(allowed))
            {
                leaders.push((class.0, *rank));
                candidates.push(Candidate { slot: rank.3, peers: ranks.len(), score: rank.0 });
            }
        }
        relations.score(&mut candidates);
        let maxima = leaders.iter().map(|(preferences, _)| *preferences).reduce(Preferences::greatest)?;
        let totals = leaders.iter().zip(&candidates).map(|((preferences, (_, pods, chance, slot)), candidate)| {
            (candidate.score + preferences.score(maxima, &self.profile), *pods, *chance, *slot)
        });
        totals.max().map(|(.., slot)| slot)
    }

    fn withdraw(&mut self, slot: usize) {
        if let Some((class, rank)) = self.entries[slot].take()
            && let Some(ranks) = self.classes.get_mut(&class)
        {
            ranks.remove(&rank);
            if ranks.is_empty() {
                self.classes.remove(&class);
            }
        }
    }

    fn enter(&mut self, slot: usize, node: Node, relations: &Relations) {
        if filters::check(&self.needs, node, &self.profile).is_err() {
            return;
        }
        let class = (Preferences::of(&self.needs, node, &self.profile), relations.positions(slot));
        let class = self.classes.get_key_value(&class).map_or_else(|| Arc::new(class), |(known, _)| known.clone());
        let score = scores::absolute(&self.needs, node, &self.images, &self.profile);
        let rank = (score, Reverse(node.usage.requested.pods), self.random.u32(..), slot);
        self.classes.entry(class.clone()).or_default().insert(rank);
        self.entries[slot] = Some((class, rank));
    }
}
