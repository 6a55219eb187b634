//! The pods that a Job creates.

use keelson_primitives::JsonExt;
use keelson_reconcile::views::PodView;
use serde_json::{Value, json};

use super::policy::Consequence;
use super::view::{Spec, TRACKING_FINALIZER};

const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const INDEX_VARIABLE: &str = "JOB_COMPLETION_INDEX";
const FAILURES: &str = "batch.kubernetes.io/job-index-failure-count";
const IGNORED_FAILURES: &str = "batch.kubernetes.io/job-index-ignored-failure-count";
/// The server cuts a longer `generateName`, which would lose the index.
const LONGEST_PREFIX: usize = 58;

/// What tells a new pod from its template.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewPod {
    pub index: Option<i64>,
    /// The counted and the ignored failures of its index, in a Job that backs off per index.
    pub failures: Option<(u32, u32)>,
}

impl NewPod {
    /// The next pod of an index, which carries on the counts of the one that failed last.
    pub fn for_index(spec: &Spec, index: i64, last_failure: Option<&PodView>) -> Self {
        let counts = last_failure.and_then(|pod| {
            let (run, ignored) = (pod.job_run.as_ref()?, spec.consequence(pod) == Consequence::Ignore);
            let counted = run.earlier_failures.saturating_add((!ignored).into());
            Some((counted, run.ignored_failures.saturating_add(ignored.into())))
        });
        Self { index: Some(index), failures: spec.backoff_limit_per_index.map(|_| counts.unwrap_or_default()) }
    }

    /// Completes a pod that was made from the template of the Job called `job`.
    pub fn build(self, job: &str, mut pod: Value) -> Value {
        let finalizers = pod.ensure_array("metadata.finalizers");
        if !finalizers.iter().any(|finalizer| finalizer == TRACKING_FINALIZER) {
            finalizers.push(TRACKING_FINALIZER.into());
        }
        let Some(index) = self.index else { return pod };
        let suffix = format!("-{index}-");
        let prefix: String = job.chars().take(LONGEST_PREFIX - suffix.len()).collect();
        pod.set_at("metadata.generateName", prefix + &suffix);
        pod.set_at("spec.hostname", format!("{job}-{index}"));
        pod.ensure_object("metadata.labels").insert(INDEX.into(), index.to_string().into());
        let annotations = pod.ensure_object("metadata.annotations");
        annotations.insert(INDEX.into(), index.to_string().into());
        if let Some((counted, ignored)) = self.failures {
            annotations.insert(FAILURES.into(), counted.to_string().into());
            annotations.extend((ignored > 0).then(|| (IGNORED_FAILURES.into(), ignored.to_string().into())));
        }
        let source = json!({"fieldRef": {"fieldPath": format!("metadata.labels['{INDEX}']")}});
        for list in ["spec.initContainers", "spec.containers"] {
            for container in pod.items_at_mut(list) {
                let variables = container.ensure_array("env");
                if !variables.iter().any(|variable| variable["name"] == INDEX_VARIABLE) {
                    variables.push(json!({"name": INDEX_VARIABLE, "valueFrom": source}));
                }
            }
        }
        pod
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_indexed_pod_knows_its_index() {
        let own = json!({"env": [{"name": INDEX_VARIABLE, "value": "mine"}]});
        let template = json!({"spec": {"initContainers": [{}], "containers": [own]}});
        let pod = NewPod { index: Some(12), failures: Some((1, 0)) }.build(&"j".repeat(60), template);
        assert_eq!(pod["metadata"]["generateName"], "j".repeat(54) + "-12-");
        assert_eq!(pod["spec"]["hostname"], "j".repeat(60) + "-12");
        assert_eq!(pod["metadata"]["annotations"], json!({INDEX: "12", FAILURES: "1"}));
        assert_eq!((pod.label(INDEX), &pod["metadata"]["finalizers"]), (Some("12"), &json!([TRACKING_FINALIZER])));
        assert_eq!(pod["spec"]["initContainers"][0]["env"][0]["name"], INDEX_VARIABLE);
        assert_eq!(pod["spec"]["containers"][0], own);
    }
}
