//! Decides which pods no node will ever clean up, and which finished ones are too many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use keelson_reconcile::views::{NodeView, PodView};
use tokio::time::Instant;

/// A node may be deleted and register again, or register after pods were bound to it.
const QUARANTINE: Duration = Duration::from_secs(40);
const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

/// The finished pods beyond the `kept` most useful: evicted ones go first, then the oldest.
pub fn surplus(mut finished: Vec<Arc<PodView>>, kept: usize) -> Vec<Arc<PodView>> {
    let rank = |pod: &PodView| (!pod.evicted, pod.meta.created);
    finished.sort_by(|a, b| (rank(a), &a.meta.name).cmp(&(rank(b), &b.meta.name)));
    finished.truncate(finished.len().saturating_sub(kept));
    finished
}

/// Whether an operator has declared the node shut down, and it does not say otherwise.
pub fn is_out_of_service(node: &NodeView) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE) && node.condition("Ready") != Some("True")
}

/// Whether the pod is being deleted, with no kubelet to finish that.
pub fn is_stuck(pod: &PodView, node: Option<&NodeView>) -> bool {
    pod.meta.is_terminating() && (pod.node_name.is_empty() || node.is_some_and(is_out_of_service))
}

/// Since when each node that pods name has been missing.
#[derive(Default)]
pub struct Quarantine(HashMap<CompactString, Instant>);

impl Quarantine {
    /// Takes the nodes that are missing now. Returns those missing for long enough, and the wait for the next.
    pub fn review<'a>(
        &mut self,
        missing: impl Iterator<Item = &'a CompactString>,
        now: Instant,
    ) -> (Vec<CompactString>, Option<Duration>) {
        self.0 = missing.map(|name| (name.clone(), self.0.get(name).copied().unwrap_or(now))).collect();
        let left = |since: &Instant| QUARANTINE.saturating_sub(now - *since);
        let due = self.0.iter().filter(|(_, since)| left(since).is_zero()).map(|(name, _)| name.clone());
        (due.collect(), self.0.values().map(left).filter(|left| !left.is_zero()).min())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{at, ready_pod};

    #[test]
    fn evicted_pods_go_first_and_then_the_oldest() {
        let pods = [("new", 3, false), ("old", 1, false), ("evicted", 4, true), ("middle", 2, false)];
        let pods = pods.map(|(name, created, evicted)| {
            let mut pod = ready_pod(name);
            (pod.meta.created, pod.evicted) = (at(created), evicted);
            Arc::new(pod)
        });
        for (kept, expected) in [(9, &[][..]), (4, &[]), (3, &["evicted"]), (1, &["evicted", "old", "middle"])] {
            let names: Vec<_> = surplus(pods.to_vec(), kept).iter().map(|pod| pod.meta.name.to_string()).collect();
            assert_eq!(names, expected, "keeping {kept}");
        }
    }

    #[test]
    fn only_a_terminating_pod_without_a_working_node_is_stuck() {
        #[rustfmt::skip]
        let cases = [
            ("unscheduled",         true,  "",     "other",        "True",    true),
            ("out of service",      true,  "node", OUT_OF_SERVICE, "Unknown", true),
            ("tainted but ready",   true,  "node", OUT_OF_SERVICE, "True",    false),
            ("merely unreachable",  true,  "node", "other",        "Unknown", false),
            ("not being deleted",   false, "node", OUT_OF_SERVICE, "Unknown", false),
        ];
        for (rule, terminating, node_name, taint, ready, expected) in cases {
            let mut pod = ready_pod("a");
            (pod.meta.deletion, pod.node_name) = (terminating.then_some(at(0)), node_name.into());
            let node = json!({"spec": {"taints": [{"key": taint, "effect": "NoExecute"}]},
                "status": {"conditions": [{"type": "Ready", "status": ready}]}});
            let node: NodeView = serde_json::from_str(&node.to_string()).unwrap();
            assert_eq!(is_stuck(&pod, Some(&node)), expected, "{rule}");
        }
    }

    #[test]
    fn a_node_that_returns_starts_its_quarantine_anew() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let nodes = ["a", "b"].map(CompactString::from);
        let mut quarantine = Quarantine::default();
        assert_eq!(quarantine.review(nodes.iter(), start), (vec![], Some(QUARANTINE)));
        assert_eq!(quarantine.review(nodes[..1].iter(), start + seconds(30)), (vec![], Some(seconds(10))));
        assert_eq!(quarantine.review(nodes.iter(), start + QUARANTINE), (vec!["a".into()], Some(QUARANTINE)));
    }
}
