//! Decides how a ReplicaSet reaches its count, and what its status says.

use std::cmp::{Ordering, Reverse};
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use keelson_reconcile::View;
use keelson_reconcile::views::{PodPhase, PodView};

use super::view::{ReplicaSet, Status};
use crate::availability::Availability;

/// The most pods created or deleted in one pass, so that a change of mind is noticed soon.
const BURST: usize = 500;
/// A node can refuse pods as fast as they are made. So at most a full set, and `SPARE_FAILURES` more, may be created
/// and fail within this time.
const FAILURE_WINDOW: SignedDuration = SignedDuration::from_secs(10);
const SPARE_FAILURES: usize = 10;

#[derive(Debug, PartialEq)]
pub enum Action {
    Nothing,
    Create(usize),
    Delete(Vec<Arc<PodView>>),
    Wait(Duration),
}

/// Decides on the set's own `pods`. `related` gives those of every set of the same controller, if they are needed.
pub fn plan(
    set: &ReplicaSet,
    pods: &[Arc<PodView>],
    related: impl FnOnce() -> Vec<Arc<PodView>>,
    now: Timestamp,
) -> Action {
    if set.meta().is_terminating() {
        return Action::Nothing;
    }
    let wanted = usize::try_from(set.spec.replicas).unwrap_or_default();
    let mut active: Vec<_> = pods.iter().filter(|pod| pod.is_active()).collect();
    match active.len().cmp(&wanted) {
        Ordering::Equal => Action::Nothing,
        Ordering::Less => {
            let just_failed =
                pods.iter().filter(|pod| pod.is_finished() && now.duration_since(pod.meta.created) < FAILURE_WINDOW);
            if just_failed.count() >= wanted + SPARE_FAILURES {
                return Action::Wait(Duration::from_secs(1));
            }
            Action::Create((wanted - active.len()).min(BURST))
        }
        Ordering::Greater => {
            let related = related();
            let mut crowding = HashMap::<&str, usize>::new();
            for pod in related.iter().filter(|pod| pod.is_active()) {
                *crowding.entry(&pod.node_name).or_default() += 1;
            }
            active
                .sort_by_cached_key(|pod| worth(pod, crowding.get(pod.node_name.as_str()).copied().unwrap_or(0), now));
            active.truncate((active.len() - wanted).min(BURST));
            Action::Delete(active.into_iter().cloned().collect())
        }
    }
}

/// Orders pods by how much is lost in deleting them.
fn worth(pod: &PodView, crowding: usize, now: Timestamp) -> impl Ord + use<> {
    let progress = match pod.phase {
        PodPhase::Running => 2,
        PodPhase::Unknown => 1,
        _ => 0,
    };
    // Ages count only by their order of magnitude and the uid breaks ties, so that pods made in one sweep over the
    // zones are not removed in the reverse sweep.
    let magnitude = |time: Timestamp| now.duration_since(time).as_nanos().checked_ilog2();
    let state = (!pod.node_name.is_empty(), progress, pod.is_ready());
    let age = (pod.ready_since.and_then(magnitude), Reverse(pod.restarts), magnitude(pod.meta.created));
    (state, pod.deletion_cost, Reverse(crowding), age, pod.meta.uid.clone())
}

/// The set's status with fresh counts, and how long until a ready pod becomes available.
pub fn count(set: &ReplicaSet, pods: &[Arc<PodView>], now: Timestamp) -> (Status, Option<Duration>) {
    let availability = Availability { min_ready_seconds: set.spec.min_ready_seconds, now };
    let mut status = Status {
        observed_generation: set.meta().generation,
        conditions: set.status.conditions.clone(),
        ..Status::default()
    };
    let mut terminating = 0;
    let mut next: Option<Duration> = None;
    for pod in pods.iter().filter(|pod| !pod.is_finished()) {
        if pod.meta.is_terminating() {
            terminating += 1;
            continue;
        }
        status.replicas += 1;
        status.fully_labeled_replicas += i32::from(set.spec.template.labels.is_subset_of(&pod.meta.labels));
        status.ready_replicas += i32::from(pod.is_ready());
        status.available_replicas += i32::from(availability.holds(pod));
        next = next.into_iter().chain(availability.wait(pod)).min();
    }
    status.terminating_replicas = Some(terminating);
    (status, next)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, ready_pod};

    const NOW: i64 = 1000;

    type Edit = fn(&mut PodView);

    fn set(replicas: i32) -> ReplicaSet {
        let mut set = ReplicaSet::default();
        set.spec.replicas = replicas;
        set
    }

    fn pod(name: &str, edit: Edit) -> Arc<PodView> {
        let mut pod = ready_pod(name);
        edit(&mut pod);
        Arc::new(pod)
    }

    #[test]
    fn reaches_the_wanted_count() {
        use Action::{Create, Nothing, Wait};
        let refused = pod("a", |pod| (pod.phase, pod.meta.created) = (PodPhase::Failed, at(NOW - 1)));
        let failed = pod("a", |pod| pod.phase = PodPhase::Failed);
        #[rustfmt::skip]
        let cases = [
            ("a settled set is left alone",   1,    vec![pod("a", |_| {})],                              Nothing),
            ("a terminating pod is replaced", 1,    vec![pod("a", |pod| pod.meta.deletion = Some(at(0)))], Create(1)),
            ("a failed pod is replaced",      1,    vec![refused.clone()],                               Create(1)),
            ("a storm of refusals is slowed", 1,    vec![refused; 11],                                   Wait(Duration::from_secs(1))),
            ("old failures slow nothing",     1,    vec![failed; 11],                                    Create(1)),
            ("a pass is bounded",             9000, vec![],                                              Create(500)),
        ];
        for (rule, wanted, pods, expected) in cases {
            assert_eq!(plan(&set(wanted), &pods, Vec::new, at(NOW)), expected, "{rule}");
        }
        let mut terminating = set(3);
        terminating.metadata.meta.deletion = Some(at(0));
        assert_eq!(plan(&terminating, &[], Vec::new, at(NOW)), Nothing);
    }

    #[test]
    fn deletes_the_pod_that_is_worth_least() {
        let cases: [(&str, Edit); 8] = [
            ("unscheduled", |pod| pod.node_name = "".into()),
            ("pending", |pod| pod.phase = PodPhase::Pending),
            ("unready", |pod| pod.ready_since = None),
            ("cheap", |pod| pod.deletion_cost = -1),
            ("on a crowded node", |pod| pod.node_name = "crowded".into()),
            ("ready for less long", |pod| pod.ready_since = Some(at(NOW - 5))),
            ("restarted", |pod| pod.restarts = (1, 0)),
            ("newer", |pod| pod.meta.created = at(NOW - 5)),
        ];
        let related = || vec![pod("other", |pod| pod.node_name = "crowded".into())];
        for (rank, (rule, edit)) in cases.iter().enumerate() {
            // The uid alone would choose the other pod.
            let victim = pod("z", *edit);
            let rivals = cases[rank + 1..].iter().map(|(_, edit)| pod("a", *edit)).chain([pod("a", |_| {})]);
            for rival in rivals {
                let action = plan(&set(1), &[rival, victim.clone()], related, at(NOW));
                assert_eq!(action, Action::Delete(vec![victim.clone()]), "{rule}");
            }
        }
    }

    #[test]
    fn counts_pods_and_waits_out_min_ready_seconds() {
        let mut set = set(3);
        set.spec.min_ready_seconds = 30;
        let pods = [
            pod("available", |_| {}),
            pod("fresh", |pod| pod.ready_since = Some(at(NOW - 10))),
            pod("unready", |pod| pod.ready_since = None),
            pod("terminating", |pod| pod.meta.deletion = Some(at(0))),
            pod("failed", |pod| pod.phase = PodPhase::Failed),
        ];
        let (status, wait) = count(&set, &pods, at(NOW));
        let counts = (status.replicas, status.ready_replicas, status.available_replicas, status.terminating_replicas);
        assert_eq!((counts, wait), ((3, 2, 1, Some(1)), Some(Duration::from_secs(20))));
        assert_eq!(count(&set, &pods, at(NOW + 20)).0.available_replicas, 2);
    }
}
