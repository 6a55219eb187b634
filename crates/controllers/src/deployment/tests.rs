//! Whole rollouts, played against the planner.

use std::time::Duration;

use keelson_primitives::IntOrString;
use keelson_reconcile::View;
use serde::Deserialize;
use serde_json::json;

use super::annotations::{REVISION, REVISION_HISTORY};
use super::plan::{Facts, plan};
use super::progress::{AVAILABLE, PROGRESSING};
use super::view::{Deployment, RollingUpdate, StrategyKind};
use crate::condition::{Condition, Truth};
use crate::replica_set::view::{REPLICA_FAILURE, ReplicaSet};
use crate::template::Template;
use crate::testing::at;

/// The pods of this image never become ready.
const BROKEN: &str = "broken";

#[derive(Default)]
struct Cluster {
    deployment: Deployment,
    sets: Vec<ReplicaSet>,
    now: i64,
    again_after: Option<Duration>,
    /// Old pods outlive their ReplicaSet's count.
    lingering: bool,
    foreign_names: Vec<String>,
}

fn template(image: &str) -> Template {
    Template::deserialize(json!({"spec": {"image": image}})).unwrap()
}

impl Cluster {
    /// A Deployment of `v1` that has been rolled out.
    fn new(replicas: i32, surge: impl Into<IntOrString>, unavailable: impl Into<IntOrString>) -> Self {
        let mut cluster = Self::default();
        cluster.deployment.metadata.meta.name = "web".into();
        let spec = &mut cluster.deployment.spec;
        spec.replicas = replicas;
        spec.progress_deadline_seconds = Some(600);
        spec.strategy.rolling_update = RollingUpdate { max_surge: surge.into(), max_unavailable: unavailable.into() };
        cluster.deploy("v1");
        cluster
    }

    fn deploy(&mut self, image: &str) -> Vec<Vec<i32>> {
        self.deployment.spec.template = template(image);
        self.settle()
    }

    /// Runs until nothing is written, and returns each different sizing on the way.
    fn settle(&mut self) -> Vec<Vec<i32>> {
        let mut steps = vec![self.sizes()];
        for _ in 0..1000 {
            // The sets' controller runs last, so that the planner also meets statuses that lag.
            if !self.reconcile() && !self.run_pods() {
                steps.dedup();
                return steps.split_off(1);
            }
            steps.push(self.sizes());
        }
        panic!("the Deployment never settled");
    }

    fn reconcile(&mut self) -> bool {
        let sets: Vec<_> = self.sets.iter().collect();
        let is_taken = |name: &str| self.foreign_names.iter().any(|taken| taken == name);
        let facts = Facts { sets: &sets, is_taken: &is_taken, has_pods: &|_| self.lingering, now: at(self.now) };
        let mut plan = plan(&self.deployment, &facts);
        if let Some((change, _)) = plan.create.take() {
            let set = self.sets.push_mut(ReplicaSet::default());
            set.metadata.meta.name = change.meta.name.clone();
            set.metadata.meta.created = at(self.now);
            set.spec.template = self.deployment.spec.template.clone();
            plan.update.push(change);
        }
        let wrote = !plan.update.is_empty() || !plan.delete.is_empty() || plan.status != self.deployment.status;
        for change in plan.update {
            let set = self.sets.iter_mut().find(|set| set.meta().name == change.meta.name).unwrap();
            set.spec.replicas = change.replicas.try_into().unwrap();
            set.spec.min_ready_seconds = change.min_ready_seconds;
            set.metadata.annotations.extend(change.annotate);
            set.metadata.meta.generation += 1;
        }
        self.sets.retain(|set| plan.delete.iter().all(|deleted| deleted.name != set.meta().name));
        (self.deployment.status, self.again_after) = (plan.status, plan.again_after);
        wrote
    }

    fn run_pods(&mut self) -> bool {
        let mut changed = false;
        for set in &mut self.sets {
            let before = set.status.clone();
            let ready = if set.spec.template.same_as(&template(BROKEN)) { 0 } else { set.spec.replicas };
            (set.status.replicas, set.status.ready_replicas, set.status.available_replicas) =
                (set.spec.replicas, ready, ready);
            set.status.observed_generation = set.meta().generation;
            changed |= set.status != before;
        }
        changed
    }

    fn sizes(&self) -> Vec<i32> {
        self.sets.iter().map(|set| set.spec.replicas).collect()
    }

    fn annotation(&self, key: &str) -> Vec<&str> {
        self.sets.iter().map(|set| set.metadata.annotations.get(key).map_or("", String::as_str)).collect()
    }

    fn reason(&self, kind: &str) -> &str {
        self.deployment.status.conditions.reason(kind)
    }
}

#[test]
fn a_rolling_update_stays_within_its_bounds() {
    #[rustfmt::skip]
    let cases = [
        ("percentages round outwards", Cluster::new(2, "25%", "25%"), vec![[2, 1], [1, 1], [1, 2], [0, 2]]),
        ("without surge",              Cluster::new(2, 0, 1),         vec![[1, 0], [1, 1], [0, 1], [0, 2]]),
        ("rounded to no room at all",  Cluster::new(1, 0, "10%"),     vec![[0, 0], [0, 1]]),
        ("all at once",                Cluster::new(3, "100%", 0),    vec![[3, 3], [0, 3]]),
        ("with room on both sides",    Cluster::new(10, 3, 2),        vec![[10, 3], [8, 3], [8, 5], [3, 5], [3, 10], [0, 10]]),
    ];
    for (rule, mut cluster, expected) in cases {
        assert_eq!(cluster.deploy("v2"), expected, "{rule}");
        assert_eq!(cluster.reason(PROGRESSING), "NewReplicaSetAvailable", "{rule}");
        assert_eq!((cluster.reason(AVAILABLE), cluster.again_after), ("MinimumReplicasAvailable", None), "{rule}");
    }
}

#[test]
fn a_rollback_reuses_the_set_under_the_next_revision() {
    let mut cluster = Cluster::new(2, 1, 0);
    for image in ["v2", "v1", "v2", "v1"] {
        cluster.deploy(image);
    }
    assert_eq!(cluster.sizes(), [2, 0]);
    assert_eq!(
        (cluster.annotation(REVISION), cluster.annotation(REVISION_HISTORY)),
        (vec!["5", "4"], vec!["1,3", "2"])
    );
}

#[test]
fn the_current_set_inherits_annotations_and_min_ready_seconds() {
    let mut cluster = Cluster::new(1, 1, 0);
    cluster.deploy("v2");
    let applied = "kubectl.kubernetes.io/last-applied-configuration";
    cluster.deployment.metadata.annotations.extend([("cause".into(), "fix".into()), (applied.into(), "{}".into())]);
    cluster.deployment.spec.min_ready_seconds = 5;
    cluster.settle();
    assert_eq!((cluster.annotation("cause"), cluster.annotation(applied)), (vec!["", "fix"], vec!["", ""]));
    assert_eq!(cluster.sets.iter().map(|set| set.spec.min_ready_seconds).collect::<Vec<_>>(), [0, 5]);
}

#[test]
fn a_stalled_rollout_keeps_the_old_pods_and_times_out() {
    let mut cluster = Cluster::new(2, "25%", "25%");
    assert_eq!(cluster.deploy(BROKEN), [[2, 1]]);
    assert_eq!(
        (cluster.reason(PROGRESSING), cluster.again_after),
        ("ReplicaSetUpdated", Some(Duration::from_secs(601)))
    );
    cluster.now = 601;
    cluster.settle();
    assert_eq!((cluster.reason(PROGRESSING), cluster.again_after), ("ProgressDeadlineExceeded", None));
    assert_eq!(cluster.deploy("v1"), [[2, 0]]);
    assert_eq!(cluster.reason(PROGRESSING), "NewReplicaSetAvailable");
}

#[test]
fn a_rollover_removes_unavailable_pods_first() {
    let mut cluster = Cluster::new(2, 1, 0);
    cluster.deploy(BROKEN);
    assert_eq!(cluster.deploy("v3"), [[2, 0, 0], [2, 0, 1], [1, 0, 1], [1, 0, 2], [0, 0, 2]]);
}

#[test]
fn scaling_in_mid_rollout_keeps_proportions() {
    for (replicas, expected) in [(15, [11, 7]), (30, [20, 13]), (5, [5, 3]), (0, [0, 0])] {
        let mut cluster = Cluster::new(10, 3, 2);
        assert_eq!(cluster.deploy(BROKEN).last().unwrap(), &[8, 5]);
        cluster.deployment.spec.replicas = replicas;
        assert_eq!(cluster.settle()[0], expected, "to {replicas}");
    }
}

#[test]
fn a_pause_stops_the_rollout_and_its_clock_but_not_scaling() {
    let mut cluster = Cluster::new(2, 1, 0);
    cluster.deployment.spec.paused = true;
    assert!(cluster.deploy(BROKEN).is_empty());
    for replicas in [0, 3] {
        cluster.deployment.spec.replicas = replicas;
        assert_eq!(cluster.settle(), [[replicas]]);
    }
    assert_eq!(cluster.reason(PROGRESSING), "DeploymentPaused");
    (cluster.now, cluster.deployment.spec.paused) = (5000, false);
    assert_eq!((cluster.settle(), cluster.reason(PROGRESSING)), (vec![vec![3, 1]], "ReplicaSetUpdated"));
}

#[test]
fn recreate_waits_until_the_old_pods_have_ended() {
    let mut cluster = Cluster::new(2, 0, 0);
    (cluster.deployment.spec.strategy.kind, cluster.lingering) = (StrategyKind::Recreate, true);
    assert_eq!(cluster.deploy("v2"), [[0]]);
    assert_eq!(cluster.reason(AVAILABLE), "MinimumReplicasUnavailable");
    cluster.lingering = false;
    assert_eq!(cluster.settle(), [[0, 2]]);
    assert_eq!(cluster.deploy("v1"), [[0, 0], [2, 0]]);
}

#[test]
fn history_is_trimmed_by_revision_once_a_rollout_is_complete() {
    let mut cluster = Cluster::new(1, 1, 0);
    cluster.deployment.spec.revision_history_limit = Some(1);
    for image in ["v2", "v1", BROKEN] {
        cluster.deploy(image);
    }
    assert_eq!(cluster.annotation(REVISION), ["3", "2", "4"]);
    cluster.deploy("v5");
    assert_eq!(cluster.annotation(REVISION), ["4", "5"]);
}

#[test]
fn a_taken_name_counts_as_a_collision() {
    let mut cluster = Cluster::new(1, 1, 0);
    cluster.foreign_names.push(format!("web-{}", template("v2").hash(None)));
    cluster.deploy("v2");
    assert_eq!(cluster.deployment.status.collision_count, Some(1));
    assert_eq!(cluster.sets[1].meta().name, format!("web-{}", template("v2").hash(Some(1))));
}

#[test]
fn the_longest_name_and_the_largest_count_still_fit() {
    let mut cluster = Cluster::new(i32::MAX, "100%", 0);
    cluster.deployment.metadata.meta.name = "a".repeat(253).into();
    assert_eq!(cluster.deploy("v2").last().unwrap(), &[0, i32::MAX]);
    assert_eq!(cluster.sets[1].meta().name.len(), 253);
}

#[test]
fn a_set_that_cannot_create_pods_shows_on_the_deployment() {
    let mut cluster = Cluster::new(1, 1, 0);
    cluster.sets[0].status.conditions.set(Condition::new(REPLICA_FAILURE, Truth::True, "FailedCreate", "quota", at(0)));
    cluster.settle();
    assert_eq!(cluster.reason(REPLICA_FAILURE), "FailedCreate");
    cluster.sets[0].status.conditions.remove(REPLICA_FAILURE);
    cluster.settle();
    assert_eq!(cluster.reason(REPLICA_FAILURE), "");
}

#[test]
fn a_terminating_deployment_changes_no_set() {
    let mut cluster = Cluster::new(1, 1, 0);
    cluster.deployment.metadata.meta.deletion = Some(at(0));
    assert!(cluster.deploy("v2").is_empty());
}
