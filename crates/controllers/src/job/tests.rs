//! Plays Jobs through their plans, and ends their pods by hand.

use std::sync::Arc;

use keelson_primitives::JsonExt;
use keelson_reconcile::views::{JobRun, PodPhase, PodView};
use serde_json::{Value, json};

use super::plan::plan;
use super::retry::Streak;
use super::view::{Job, TRACKING_FINALIZER};
use crate::testing::{at, ready_pod};

#[derive(Default)]
struct World {
    job: Job,
    pods: Vec<PodView>,
    streak: Streak,
    now: i64,
    wake_at: Option<i64>,
}

fn indexed(completions: i64, mut spec: Value) -> World {
    spec.set_at("completionMode", "Indexed");
    spec.set_at("completions", completions);
    spec.set_at("parallelism", completions);
    World::new(spec)
}

fn on_exit(action: &str, code: i32) -> Value {
    json!({"action": action, "onExitCodes": {"operator": "In", "values": [code]}})
}

impl World {
    fn new(mut spec: Value) -> Self {
        for (field, default) in [("parallelism", 1), ("backoffLimit", 6)] {
            spec.set_at(field, spec.i64_at(field).unwrap_or(default));
        }
        let job = serde_json::from_str(&json!({"spec": spec}).to_string()).unwrap();
        let mut world = Self { job, ..Self::default() };
        world.settle();
        world
    }

    /// Makes one pass, in which finalizers stay unless it `releases`. Returns whether it wrote.
    fn pass(&mut self, releases: bool) -> bool {
        let (pods, now): (Vec<_>, _) = (self.pods.iter().cloned().map(Arc::new).collect(), at(self.now));
        self.streak.observe(&self.job.spec, &pods, now);
        let plan = plan(&self.job, &pods, &self.streak, true, now);
        let before = (self.pods.clone(), std::mem::replace(&mut self.job.status, plan.status));
        for pod in &mut self.pods {
            let is_in = |list: &[Arc<PodView>]| list.iter().any(|listed| listed.meta.uid == pod.meta.uid);
            let (is_surplus, is_released, stops) = (is_in(&plan.surplus), is_in(&plan.release), is_in(&plan.stop));
            if is_surplus || (is_released && releases) {
                pod.meta.finalizers = [].into();
            }
            if is_surplus || stops {
                pod.meta.deletion = Some(now);
            }
        }
        for new in plan.create {
            let (earlier_failures, ignored_failures) = new.failures.unwrap_or_default();
            let mut pod = ready_pod(&self.pods.len().to_string());
            pod.meta.finalizers = [TRACKING_FINALIZER.into()].into();
            pod.job_run =
                Some(JobRun { index: new.index, earlier_failures, ignored_failures, ..JobRun::default() }.into());
            self.pods.push(pod);
        }
        self.wake_at = plan.wake_at.map(|time| time.as_second());
        before != (self.pods.clone(), self.job.status.clone())
    }

    fn settle(&mut self) {
        assert!((0..20).any(|_| self.job.ending().is_some() || !self.pass(true)), "the Job never stops writing");
    }

    fn wait(&mut self, seconds: i64) {
        self.now += seconds;
        self.settle();
    }

    fn run(&mut self, pod: usize) -> &mut JobRun {
        self.pods[pod].job_run.as_mut().unwrap()
    }

    fn end(&mut self, pod: usize, code: i32) {
        self.pods[pod].phase = if code == 0 { PodPhase::Succeeded } else { PodPhase::Failed };
        self.run(pod).ended = Some(at(self.now));
        self.run(pod).exit_codes = (code != 0).then(|| ("main".into(), code)).into_iter().collect();
    }

    fn exit(&mut self, pod: usize, code: i32) {
        self.end(pod, code);
        self.settle();
    }

    /// Active, succeeded and failed.
    fn counts(&self) -> [i64; 3] {
        [self.job.status.active, self.job.status.succeeded, self.job.status.failed]
    }

    /// The true conditions, as `type:reason`.
    fn conditions(&self) -> String {
        let all = json!(self.job.status);
        let holding = all.items_at("conditions").iter().filter(|condition| condition["status"] == "True");
        holding.map(|each| format!("{}:{}", each.str_at("type"), each.str_at("reason"))).collect::<Vec<_>>().join(" ")
    }

    fn running_indexes(&self) -> Vec<i64> {
        self.pods.iter().filter(|pod| pod.is_active()).filter_map(|pod| pod.job_run.as_ref()?.index).collect()
    }
}

#[test]
fn runs_no_more_pods_than_are_still_needed() {
    let mut world = World::new(json!({"completions": 3, "parallelism": 2}));
    for (pod, counts) in [(0, [2, 1, 0]), (1, [1, 2, 0]), (2, [0, 3, 0])] {
        world.exit(pod, 0);
        assert_eq!(world.counts(), counts);
    }
    assert_eq!(world.conditions(), "SuccessCriteriaMet:CompletionsReached Complete:CompletionsReached");
    assert_eq!((world.pods.len(), world.job.status.completion_time), (3, Some(at(0))));
}

#[test]
fn a_pod_counts_once_however_long_its_finalizer_stays() {
    let mut world = World::new(json!({"completions": 2, "parallelism": 2}));
    world.end(0, 0);
    assert!(world.pass(false) && !world.pass(false));
    assert_eq!((world.counts(), world.job.status.uncounted.succeeded.len()), ([1, 0, 0], 1));
    world.pods.remove(0);
    world.settle();
    assert_eq!((world.counts(), world.job.status.uncounted.succeeded.len()), ([1, 1, 0], 0));
}

#[test]
fn a_flood_of_outcomes_is_counted_in_portions() {
    let mut world = World::new(json!({"completions": 600, "parallelism": 600}));
    (0..600).for_each(|pod| world.end(pod, 0));
    world.pass(true);
    assert_eq!(world.job.status.uncounted.succeeded.len(), 500);
    world.settle();
    assert_eq!((world.counts(), world.job.ending().is_some()), ([0, 600, 0], true));
}

#[test]
fn a_work_queue_drains_after_its_first_success() {
    let mut world = World::new(json!({"parallelism": 2}));
    world.exit(0, 0);
    assert_eq!((world.counts(), world.conditions().as_str()), ([1, 1, 0], ""));
    world.exit(1, 1);
    assert_eq!((world.counts(), world.job.ending().unwrap().kind.as_str()), ([0, 1, 1], "Complete"));
}

#[test]
fn failures_back_off_until_a_success_and_end_at_the_limit() {
    let mut world = World::new(json!({"completions": 2, "backoffLimit": 3}));
    for (pod, code, delay) in [(0, 1, 10), (1, 1, 20), (2, 0, 0), (3, 1, 10)] {
        world.wait(1);
        world.exit(pod, code);
        assert_eq!(world.wake_at.map_or(0, |time| time - world.now), delay, "after pod {pod}");
        world.wait(delay);
        assert_eq!(world.pods.len(), pod + 2);
    }
    world.exit(4, 1);
    assert_eq!(world.conditions(), "FailureTarget:BackoffLimitExceeded Failed:BackoffLimitExceeded");
    assert_eq!(world.counts(), [0, 1, 4]);
}

#[test]
fn restarts_count_only_on_failure() {
    for (policy, limit, restarts, fails) in
        [("OnFailure", 2, 1, false), ("OnFailure", 2, 2, true), ("OnFailure", 0, 0, false), ("Never", 2, 5, false)]
    {
        let mut world = World::new(json!({"backoffLimit": limit, "template": {"spec": {"restartPolicy": policy}}}));
        world.run(0).restarts = restarts;
        world.settle();
        assert_eq!(world.pods[0].meta.is_terminating(), fails, "{policy}, {restarts} of {limit}");
    }
}

#[test]
fn a_job_finishes_only_when_its_pods_have_ended() {
    let mut world = World::new(json!({"activeDeadlineSeconds": 5}));
    assert_eq!(world.wake_at, Some(5));
    world.wait(5);
    assert_eq!(world.conditions(), "FailureTarget:DeadlineExceeded");
    assert_eq!((world.counts(), world.job.status.terminating), ([0, 0, 1], Some(1)));
    world.exit(0, 0);
    assert_eq!((world.counts(), world.job.ending().unwrap().kind.as_str()), ([0, 0, 1], "Failed"));
}

#[test]
fn suspension_costs_no_failure_and_restarts_the_deadline() {
    let mut world = World::new(json!({"activeDeadlineSeconds": 5}));
    world.job.spec.suspend = true;
    world.wait(1);
    world.exit(0, 137);
    world.wait(1);
    assert_eq!((world.counts(), world.conditions().as_str()), ([0, 0, 0], "Suspended:JobSuspended"));
    assert_eq!(world.job.status.start_time, None);
    world.job.spec.suspend = false;
    world.wait(5);
    assert_eq!((world.counts(), world.conditions().as_str(), world.wake_at), ([1, 0, 0], "", Some(12)));
}

#[test]
fn the_replacement_policy_says_when_a_deleted_pod_has_failed() {
    for (policy, counts) in [("TerminatingOrFailed", [1, 0, 1]), ("Failed", [0, 0, 0])] {
        let mut world = World::new(json!({"podReplacementPolicy": policy}));
        world.pods[0].meta.deletion = Some(at(30));
        world.settle();
        world.wait(10);
        assert_eq!((world.counts(), world.job.status.terminating), (counts, Some(1)), "{policy}");
        world.exit(0, 137);
        world.wait(10);
        assert_eq!(world.counts(), [1, 0, 1], "{policy}");
    }
}

#[test]
fn the_first_matching_failure_rule_decides() {
    let disrupted = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]});
    let other = json!({"action": "FailJob", "onExitCodes": {"containerName": "side", "operator": "In", "values": [1]}});
    let rest = json!({"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [1]}});
    let spec = json!({"podFailurePolicy": {"rules": [disrupted, other, on_exit("Count", 2), rest]}});
    let fatal = "Container main for pod ns/0 failed with exit code 3 matching FailJob rule at index 3";
    for (code, disruption, failed, message) in
        [(1, "False", 1, ""), (2, "False", 1, ""), (3, "True", 0, ""), (3, "False", 1, fatal)]
    {
        let mut world = World::new(spec.clone());
        world.run(0).conditions = [("DisruptionTarget".into(), disruption.into())].into();
        world.exit(0, code);
        let said = world.job.ending().map_or("", |ending| &ending.message);
        assert_eq!((world.job.status.failed, said), (failed, message), "code {code}");
    }
}

#[test]
fn each_index_backs_off_and_fails_by_itself() {
    let rules = [on_exit("FailIndex", 42), on_exit("Ignore", 7)];
    let mut world = indexed(3, json!({"backoffLimitPerIndex": 1, "podFailurePolicy": {"rules": rules}}));
    world.exit(0, 42);
    world.exit(1, 7);
    world.wait(5);
    world.exit(2, 1);
    world.wait(5);
    assert_eq!((world.running_indexes(), world.wake_at), (vec![1], Some(15)));
    assert_eq!((world.run(3).earlier_failures, world.run(3).ignored_failures), (0, 1));
    world.wait(5);
    world.exit(3, 0);
    world.exit(4, 1);
    let status = &world.job.status;
    assert_eq!((status.completed_indexes.as_str(), status.failed_indexes.as_deref()), ("1", Some("0,2")));
    assert_eq!((world.counts(), world.job.ending().unwrap().reason.as_str()), ([0, 1, 3], "FailedIndexes"));
}

#[test]
fn too_many_failed_indexes_stop_the_others() {
    let mut world = indexed(3, json!({"backoffLimitPerIndex": 0, "maxFailedIndexes": 1}));
    world.exit(0, 1);
    assert_eq!(world.running_indexes(), [1, 2]);
    world.exit(2, 1);
    assert_eq!((world.counts(), world.conditions().as_str()), ([0, 0, 3], "FailureTarget:MaxFailedIndexesExceeded"));
}

#[test]
fn a_success_policy_stops_the_others_without_blame() {
    let rules = [
        (json!({"succeededCount": 1}), 1),
        (json!({"succeededIndexes": "1,2"}), 3),
        (json!({"succeededIndexes": "1-3", "succeededCount": 1}), 2),
    ];
    for (rule, needed) in rules {
        let mut world = indexed(4, json!({"successPolicy": {"rules": [rule]}}));
        for pod in 0..needed {
            assert_eq!(world.conditions(), "", "{rule}");
            world.exit(pod, 0);
        }
        (needed..4).for_each(|pod| world.exit(pod, 137));
        assert_eq!(world.conditions(), "SuccessCriteriaMet:SuccessPolicy Complete:SuccessPolicy", "{rule}");
        assert_eq!(world.counts(), [0, needed as i64, 0], "{rule}");
    }
}

#[test]
fn an_indexed_job_scales_and_sheds_duplicates() {
    let mut world = indexed(4, json!({}));
    world.exit(3, 0);
    (world.job.spec.completions, world.job.spec.parallelism) = (Some(2), 2);
    world.settle();
    assert_eq!((world.running_indexes(), world.counts()), (vec![0, 1], [2, 0, 0]));
    (world.job.spec.completions, world.job.spec.parallelism) = (Some(4), 4);
    world.run(1).index = Some(0);
    world.settle();
    assert_eq!((world.running_indexes(), world.counts()), (vec![0, 1, 2, 3], [4, 0, 0]));
}

#[test]
fn a_job_that_is_being_deleted_lets_its_pods_go() {
    let mut world = World::new(json!({"parallelism": 2}));
    (world.job.metadata.deletion, world.job.spec.parallelism) = (Some(at(0)), 3);
    world.settle();
    assert_eq!(world.pods.iter().map(|pod| pod.meta.finalizers.len()).collect::<Vec<_>>(), [0, 0]);
}
