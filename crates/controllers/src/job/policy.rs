//! The policies by which a Job judges a failed pod, or succeeds early.

use compact_str::CompactString;
use keelson_reconcile::views::{JobRun, PodView};
use keelson_rules::Indexes;
use serde::Deserialize;

/// What a pod's failure means for its Job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
pub enum Consequence {
    FailJob,
    FailIndex,
    Ignore,
    #[default]
    #[serde(other)]
    Count,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct FailurePolicy {
    rules: Vec<FailureRule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct FailureRule {
    action: Consequence,
    on_exit_codes: Option<ExitCodes>,
    on_pod_conditions: Option<Vec<ConditionPattern>>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ExitCodes {
    container_name: Option<CompactString>,
    operator: CompactString,
    values: Vec<i32>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ConditionPattern {
    r#type: CompactString,
    status: CompactString,
}

impl FailurePolicy {
    /// The action of the first rule that matches a failed pod, and a sentence on the match.
    pub fn judge(&self, pod: &PodView) -> Option<(Consequence, String)> {
        let run = pod.job_run.as_deref()?;
        self.rules.iter().enumerate().find_map(|(position, rule)| {
            let cause = rule.cause(pod, run)?;
            Some((rule.action, format!("{cause} matching {:?} rule at index {position}", rule.action)))
        })
    }
}

impl FailureRule {
    fn cause(&self, pod: &PodView, run: &JobRun) -> Option<String> {
        if let Some(wanted) = &self.on_exit_codes {
            let (container, code) = run.exit_codes.iter().find(|(container, code)| {
                wanted.container_name.as_ref().is_none_or(|name| name == container)
                    && wanted.values.contains(code) == (wanted.operator == "In")
            })?;
            return Some(format!("Container {container} for pod {} failed with exit code {code}", pod.meta.key()));
        }
        let (kind, _) = run.conditions.iter().find(|(kind, status)| {
            self.on_pod_conditions.iter().flatten().any(|wanted| wanted.r#type == *kind && wanted.status == *status)
        })?;
        Some(format!("Pod {} has condition {kind}", pod.meta.key()))
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct SuccessPolicy {
    rules: Vec<SuccessRule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SuccessRule {
    succeeded_indexes: Option<String>,
    succeeded_count: Option<i64>,
}

impl SuccessPolicy {
    /// The position of the first rule that the `completed` indexes meet.
    pub fn rule_met(&self, completed: &Indexes, completions: i64) -> Option<usize> {
        self.rules.iter().position(|rule| {
            let Some(named) = &rule.succeeded_indexes else {
                return rule.succeeded_count.is_some_and(|needed| completed.count() >= needed);
            };
            let named = read_indexes(named, completions);
            named.count() > 0 && named.count_shared(completed) >= rule.succeeded_count.unwrap_or(named.count())
        })
    }
}

/// Reads a set that may have been written before the Job was scaled down to `completions`.
pub fn read_indexes(text: &str, completions: i64) -> Indexes {
    Indexes::parse(text, i64::MAX).unwrap_or_default().below(completions)
}
