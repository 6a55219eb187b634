//! The rules for a Job's status. Other controllers may write it, so they state what clients can rely on.
//!
//! Most apply only when one of their fields changes: a status can be at odds with a spec that was just edited.

use keelson_primitives::{JsonExt, time};
use keelson_rules::Indexes;
use serde_json::Value;

use super::job_spec::is_indexed;
use crate::Field;
use crate::table::{condition, is_true};
use crate::validation::Seen;

const COMPLETE: &str = "Complete";
const FAILED: &str = "Failed";
const FAILING: &str = "FailureTarget";
const SUCCEEDING: &str = "SuccessCriteriaMet";

fn is_finished(job: &Value) -> bool {
    is_true(job, COMPLETE) || is_true(job, FAILED)
}

/// A write to the status.
#[derive(Clone, Copy)]
struct Change<'a> {
    job: Field<'a>,
    old: &'a Value,
}

/// Checks a new status.
pub fn validate(job: Field, old: &Value) {
    let change = Change { job, old };
    change.validate_counts();
    change.validate_conditions();
    change.validate_times();
    change.validate_indexes();
}

impl<'a> Change<'a> {
    fn status(self, name: &'static str) -> Field<'a> {
        self.job.field("status").field(name)
    }

    fn touches(self, name: &str) -> bool {
        self.job.at("status").at(name) != self.old.at("status").at(name)
    }

    fn flips(self, condition: &str) -> bool {
        is_true(&self.job, condition) != is_true(self.old, condition)
    }

    /// The field, muted unless the Job is finished and either that or the field is news.
    fn once_finished(self, name: &'static str) -> Field<'a> {
        self.status(name).when(is_finished(&self.job) && (!is_finished(self.old) || self.touches(name)))
    }

    fn validate_counts(self) {
        let [active, succeeded, failed, ready, _] =
            ["active", "succeeded", "failed", "ready", "terminating"].map(|name| self.status(name).non_negative());
        failed.must(failed.int() >= self.old.int_at("status.failed"), "cannot decrease the failed counter");
        let spec = self.job.at("spec");
        let is_elastic = is_indexed(spec) && spec.at("completions") == spec.at("parallelism");
        let keeps_successes = succeeded.int() >= self.old.int_at("status.succeeded");
        succeeded.must(is_elastic || keeps_successes, "cannot decrease the succeeded counter");
        ready
            .when(!ready.is_null() && (self.touches("ready") || self.touches("active")))
            .must(ready.int() <= active.int(), "cannot set more ready pods than active");
        for name in ["active", "terminating"] {
            let count = self.once_finished(name);
            count.must(count.int() <= 0, &format!("{name}>0 is invalid for finished job"));
        }

        self.once_finished("uncountedTerminatedPods").unless_empty().invalid("must be empty for finished job");
        let (uncounted, mut seen) = (self.status("uncountedTerminatedPods"), Seen::new());
        for uid in uncounted.each("succeeded").chain(uncounted.each("failed")) {
            uid.must(!uid.is_empty(), "must not be empty").unless_empty().unique(&mut seen);
        }
    }

    fn validate_conditions(self) {
        let (conditions, holds) = (self.status("conditions"), |name| is_true(&self.job, name));
        for name in [COMPLETE, FAILED, FAILING, SUCCEEDING] {
            let is_withdrawn = is_true(self.old, name) && !holds(name);
            conditions.when(is_withdrawn).invalid(&format!("cannot disable the terminal {name}=True condition"));
        }
        for (good, bad) in [(COMPLETE, FAILED), (COMPLETE, FAILING), (SUCCEEDING, FAILED), (SUCCEEDING, FAILING)] {
            let clash = holds(good) && holds(bad) && (self.flips(good) || self.flips(bad));
            conditions.when(clash).invalid(&format!("cannot set {good}=True and {bad}=true conditions"));
        }
        for (end, herald) in [(COMPLETE, SUCCEEDING), (FAILED, FAILING)] {
            conditions
                .when(holds(end) && self.flips(end) && !holds(herald))
                .invalid(&format!("cannot set {end}=True condition without the {herald}=true condition"));
        }
        conditions
            .when(is_true(self.old, COMPLETE) && holds(SUCCEEDING) && self.flips(SUCCEEDING))
            .invalid("cannot set SuccessCriteriaMet=True for Job already has Complete=true conditions");
    }

    fn validate_times(self) {
        let (start, end) = (self.status("startTime"), self.status("completionTime"));
        let is_suspended = self.job.bool_at("spec.suspend");
        let never_starts = is_suspended && self.job.i64_at("spec.completions") == Some(0);
        self.once_finished("startTime").when(!never_starts).require("startTime is required for finished job");
        let resumes = is_true(self.old, "Suspended") && condition(&self.job, "Suspended").str_at("status") == "False";
        start
            .when(self.old.has("status.startTime") && self.touches("startTime") && !is_suspended && !resumes)
            .missing("startTime cannot be removed for unsuspended job");

        let news = end.when(self.flips(COMPLETE) || self.touches("completionTime"));
        if is_true(&self.job, COMPLETE) {
            news.require("completionTime is required for Complete jobs");
        } else {
            news.unless_empty().invalid("cannot set completionTime when there is no Complete=True condition");
        }
        let end = end.unless_empty();
        end.when(self.old.has("status.completionTime")).immutable(self.old.at("status.completionTime"));
        end.when(self.touches("startTime") || self.touches("completionTime"))
            .must(time::parse(end.str()) >= time::parse(start.str()), "must be equal to or after `startTime`");
    }

    fn validate_indexes(self) {
        let spec = self.job.at("spec");
        let [completed, failed] = ["completedIndexes", "failedIndexes"].map(|name| {
            let indexes = self.job.field("status").optional(name).when(self.touches(name));
            let parsed = spec.i64_at("completions").map(|completions| Indexes::parse(indexes.str(), completions));
            if let Some(Err(fault)) = &parsed {
                indexes.invalid(&format!("error parsing {name}: {fault}"));
            }
            (indexes, parsed.and_then(Result::ok).unwrap_or_default())
        });
        completed.0.must(is_indexed(spec), "cannot set non-empty completedIndexes when non-indexed completion mode");
        let per_index = spec.has("backoffLimitPerIndex");
        failed.0.must(per_index, "cannot set non-null failedIndexes when backoffLimitPerIndex is null");
        if let Some(index) = failed.1.first_shared(&completed.1) {
            self.status("failedIndexes")
                .when(self.touches("failedIndexes") || self.touches("completedIndexes"))
                .invalid(&format!("failedIndexes and completedIndexes overlap at index: {index}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::{example, job::RESOURCE};
    use crate::testing::{check_updates, create, update, with};
    use serde_json::json;

    #[test]
    fn a_status_only_moves_forward() {
        let (start, end) = ("2026-01-01T00:00:00Z", "2026-01-01T00:01:00Z");
        let holds = |name| json!({"type": name, "status": "True"});
        let running = json!({"startTime": start, "active": 1, "failed": 1});
        let running = update(&RESOURCE, &create(&RESOURCE, example()), "status", "/status", running);
        let conditions = [holds("SuccessCriteriaMet"), holds("Complete")];
        let done = json!({"startTime": start, "completionTime": end, "failed": 1, "conditions": conditions});
        #[rustfmt::skip]
        check_updates(&RESOURCE, &running, "status", &[
            ("/status/failed",           json!(0),                         &["status.failed Invalid"]),
            ("/status/ready",            json!(2),                         &["status.ready Invalid"]),
            ("/status/completionTime",   json!(end),                       &["status.completionTime Invalid"]),
            ("/status/completedIndexes", json!("0"),                       &["status.completedIndexes Invalid"]),
            ("/status/conditions",       json!([holds("Failed")]),         &["status.active Invalid", "status.conditions Invalid"]),
            ("/status",                  with(&done, "/completionTime", json!(null)), &["status.completionTime Required"]),
        ]);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &update(&RESOURCE, &running, "status", "/status", done), "status", &[
            ("/status/completionTime", json!(start),           &["status.completionTime Invalid"]),
            ("/status/conditions/2",   holds("FailureTarget"), &["status.conditions Invalid"]),
        ]);
    }
}
