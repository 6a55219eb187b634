//! Decides whether a Job has succeeded or failed, and why.

use jiff::{SignedDuration, Timestamp};

use super::policy::Consequence;
use super::tally::Tally;
use super::view::{FAILING, SUCCEEDING, Spec};
use crate::condition::{Condition, Truth};

/// A condition of a Job that begins at `now`.
pub fn condition(kind: &str, status: Truth, reason: &str, message: &str, now: Timestamp) -> Condition {
    let condition = Condition::new(kind, status, reason, message, now);
    Condition { last_probe_time: condition.last_transition_time, ..condition }
}

/// When a Job that started at `start` runs out of time. A suspended Job does not.
pub fn deadline(spec: &Spec, start: Option<Timestamp>) -> Option<Timestamp> {
    let allowed = spec.active_deadline_seconds.filter(|_| !spec.suspend)?;
    start?.checked_add(SignedDuration::from_secs(allowed)).ok()
}

/// The interim condition of a Job whose outcome is certain. Any cause of failure outweighs those of success.
pub fn verdict(spec: &Spec, tally: &Tally, start: Option<Timestamp>, now: Timestamp) -> Option<Condition> {
    let failing = failure(spec, tally, start, now).map(|cause| (FAILING, cause));
    let (kind, (reason, message)) = failing.or_else(|| Some((SUCCEEDING, success(spec, tally)?)))?;
    Some(condition(kind, Truth::True, reason, &message, now))
}

fn failure(spec: &Spec, tally: &Tally, start: Option<Timestamp>, now: Timestamp) -> Option<(&'static str, String)> {
    let failed_pods = tally.pods.iter().filter(|pod| spec.has_failed(pod));
    let mut judgements = failed_pods.filter_map(|pod| spec.pod_failure_policy.as_ref()?.judge(pod));
    if let Some((_, message)) = judgements.find(|(consequence, _)| *consequence == Consequence::FailJob) {
        return Some(("PodFailurePolicy", message));
    }
    let failed_indexes = tally.failed_indexes.count();
    let (reason, message) = if tally.failed > spec.backoff_limit || restarts_too_often(spec, tally) {
        ("BackoffLimitExceeded", "Job has reached the specified backoff limit")
    } else if deadline(spec, start).is_some_and(|deadline| now >= deadline) {
        ("DeadlineExceeded", "Job was active longer than specified deadline")
    } else if spec.max_failed_indexes.is_some_and(|most| failed_indexes > most) {
        ("MaxFailedIndexesExceeded", "Job has exceeded the specified maximal number of failed indexes")
    } else if failed_indexes > 0 && Some(failed_indexes + tally.succeeded) >= spec.completions {
        ("FailedIndexes", "Job has failed indexes")
    } else {
        return None;
    };
    Some((reason, message.to_owned()))
}

/// Under `restartPolicy: OnFailure` containers fail rather than pods. The restarts of sidecars count only then.
fn restarts_too_often(spec: &Spec, tally: &Tally) -> bool {
    let running = tally.pods.iter().filter(|pod| !pod.is_finished());
    let restarts: i64 = running.filter_map(|pod| pod.job_run.as_ref()).map(|run| i64::from(run.restarts)).sum();
    restarts >= spec.backoff_limit.max(1)
        && spec.template.to_json().is_ok_and(|template| template["spec"]["restartPolicy"] == "OnFailure")
}

fn success(spec: &Spec, tally: &Tally) -> Option<(&'static str, String)> {
    let completions = spec.completions.unwrap_or(1);
    if let Some(position) = spec.success_policy.rule_met(&tally.completed_indexes, completions) {
        return Some(("SuccessPolicy", format!("Matched rules at index {position}")));
    }
    (tally.succeeded >= completions && tally.active.is_empty())
        .then(|| ("CompletionsReached", "Reached expected number of succeeded pods".to_owned()))
}
