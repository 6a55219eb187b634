//! How many more pods each disruption budget can lose.

use std::collections::HashMap;
use std::sync::Arc;

use compact_str::CompactString;
use keelson_reconcile::Key;
use keelson_reconcile::views::{BudgetView, PodView};

/// How many victims each budget has that its status does not yet count.
pub type Losses = HashMap<Key, i32>;

#[derive(Default)]
pub struct Budgets(HashMap<CompactString, Vec<Arc<BudgetView>>>);

impl Budgets {
    pub fn set(&mut self, key: &Key, budget: Option<&Arc<BudgetView>>) {
        let budgets = self.0.entry(key.namespace.clone()).or_default();
        budgets.retain(|other| other.meta.name != key.name);
        budgets.extend(budget.cloned());
        if budgets.is_empty() {
            self.0.remove(&key.namespace);
        }
    }

    /// Adds a victim to `losses`, and tells whether that overdraws a budget.
    pub fn charge(&self, pod: &PodView, losses: &mut Losses) -> bool {
        let mut overdrawn = false;
        for budget in self.0.get(&pod.meta.namespace).into_iter().flatten() {
            if budget.covers(&pod.meta) && !budget.status.disrupted_pods.contains_key(&pod.meta.name) {
                let lost = losses.entry(budget.meta.key()).or_default();
                *lost += 1;
                overdrawn |= *lost > budget.status.disruptions_allowed;
            }
        }
        overdrawn
    }
}
