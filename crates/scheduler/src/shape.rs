//! What makes pods interchangeable to the scheduler.

use std::sync::Arc;

use compact_str::CompactString;
use keelson_primitives::Labels;
use keelson_reconcile::views::PodView;
use keelson_rules::PodNeeds;

/// Pods of one shape fit the same nodes and like them equally, whatever extensions may add.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Shape {
    pub namespace: CompactString,
    /// The controller's uid, which decides the default spread.
    pub owner: Option<CompactString>,
    labels: Labels,
    needs: Arc<PodNeeds>,
}

impl Shape {
    pub fn of(pod: &PodView) -> Self {
        Self {
            namespace: pod.meta.namespace.clone(),
            owner: pod.meta.controller().map(|owner| owner.uid.clone()),
            labels: pod.meta.labels.clone(),
            needs: pod.needs.clone(),
        }
    }
}
