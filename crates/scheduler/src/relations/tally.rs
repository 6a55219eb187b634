//! Topology domains, and a running count for each.

use std::collections::HashMap;
use std::sync::Arc;

use compact_str::CompactString;

use crate::node::Slot;

/// Past this many, the partitions that no tally uses are dropped.
const PARTITIONS_KEPT: usize = 16;

/// The nodes, grouped by their value for one label.
struct Partition {
    key: CompactString,
    /// By slot. A node without the label is in no domain.
    domains: Vec<Option<u32>>,
    /// The number of nodes in each domain.
    sizes: Vec<u32>,
}

impl Partition {
    fn new(key: &str, slots: &[Slot]) -> Self {
        let (mut numbers, mut sizes) = (HashMap::new(), Vec::new());
        let domains = slots.iter().map(|slot| {
            let domain = *numbers.entry(slot.view.as_ref()?.meta.labels.get(key)?).or_insert(sizes.len());
            sizes.resize(numbers.len(), 0);
            sizes[domain] += 1;
            Some(domain as u32)
        });
        Self { key: key.into(), domains: domains.collect(), sizes }
    }
}

/// The partitions in use. They hold until a node changes.
#[derive(Default)]
pub struct Topology(Vec<Arc<Partition>>);

impl Topology {
    /// A count of zero for each value of the node label `key`.
    pub fn tally(&mut self, key: &str, slots: &[Slot]) -> Tally {
        let partition = self.0.iter().find(|partition| partition.key == key).cloned().unwrap_or_else(|| {
            if self.0.len() >= PARTITIONS_KEPT {
                self.0.retain(|partition| Arc::strong_count(partition) > 1);
            }
            let partition = Arc::new(Partition::new(key, slots));
            self.0.push(partition.clone());
            partition
        });
        Tally { counts: vec![0; partition.sizes.len()], total: 0, partition }
    }
}

/// Nodes in equal positions have equal counts, and a position changes only with the pods on its own node.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Position {
    Outside,
    /// In this domain, with other nodes.
    Shared(usize),
    /// In a domain of its own, which has this count.
    Alone(i64),
}

pub struct Tally {
    partition: Arc<Partition>,
    counts: Vec<i64>,
    total: i64,
}

impl Tally {
    pub fn key(&self) -> &str {
        &self.partition.key
    }

    pub fn domain(&self, slot: usize) -> Option<usize> {
        self.partition.domains.get(slot)?.map(|domain| domain as usize)
    }

    /// The count in the node's domain, if it is in one.
    pub fn around(&self, slot: usize) -> Option<i64> {
        self.domain(slot).map(|domain| self.counts[domain])
    }

    pub fn total(&self) -> i64 {
        self.total
    }

    pub fn add(&mut self, slot: usize, amount: i64) {
        if let Some(domain) = self.domain(slot) {
            self.counts[domain] += amount;
            self.total += amount;
        }
    }

    pub fn position(&self, slot: usize) -> Position {
        match self.domain(slot) {
            None => Position::Outside,
            Some(domain) if self.partition.sizes[domain] == 1 => Position::Alone(self.counts[domain]),
            Some(domain) => Position::Shared(domain),
        }
    }
}
