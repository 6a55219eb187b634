//! Job: its generated selector, and what may change after it is created.

use keelson_primitives::time::{self, Timestamp};
use keelson_primitives::{JsonExt, Selector, names};
use serde_json::{Value, json};

use super::job_spec::{self, is_indexed};
use crate::defaults::Defaults;
use crate::groups::apps;
use crate::groups::core::pod;
use crate::table::is_true;
use crate::validation::selector::validate_label_selector;
use crate::{Column, Context, Field, Propagation, Resource, SelectableField, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    categories: &["all"],
    subresources: &[Subresource::STATUS],
    default_propagation: Propagation::Orphan,
    generation_tracks: &["spec"],
    selectable_fields: &[SelectableField::at(&["status.succeeded"]).named("status.successful").or("0")],
    columns: &[
        Column::NAME,
        Column::text("Status", "How far it has come.", progress),
        Column::text("Completions", "Pods that succeeded, out of those needed.", completions),
        Column::timed("Duration", "How long it ran.", duration),
        Column::AGE,
        apps::CONTAINERS,
        apps::IMAGES,
        apps::SELECTOR,
    ],
    ..Resource::new(super::V1, "Job", "jobs", &Job)
};

const POD_LABELS: &str = "spec.template.metadata.labels";
const UID_LABEL: &str = "batch.kubernetes.io/controller-uid";
const IMMUTABLE: [&str; 6] =
    ["selector", "completionMode", "podFailurePolicy", "backoffLimitPerIndex", "managedBy", "successPolicy"];
/// What a queueing system may set in the template of a suspended Job.
const PLACEMENT: [&str; 6] = [
    "metadata.labels",
    "metadata.annotations",
    "spec.affinity.nodeAffinity",
    "spec.nodeSelector",
    "spec.tolerations",
    "spec.schedulingGates",
];

fn progress(job: &Value) -> String {
    let first_of = |conditions: &[&'static str]| conditions.iter().copied().find(|name| is_true(job, name));
    let state = first_of(&["Complete", "Failed"])
        .or(job.has("metadata.deletionTimestamp").then_some("Terminating"))
        .or(first_of(&["Suspended", "FailureTarget", "SuccessCriteriaMet"]));
    state.unwrap_or("Running").to_owned()
}

fn completions(job: &Value) -> String {
    let succeeded = job.int_at("status.succeeded");
    match (job.i64_at("spec.completions"), job.int_at("spec.parallelism")) {
        (None, parallelism @ 2..) => format!("{succeeded}/1 of {parallelism}"),
        (needed, _) => format!("{succeeded}/{}", needed.unwrap_or(1)),
    }
}

fn duration(job: &Value, now: Timestamp) -> String {
    let end = time::parse(job.str_at("status.completionTime")).unwrap_or(now);
    let start = time::parse(job.str_at("status.startTime"));
    start.map(|start| time::human_duration(end.duration_since(start).as_secs())).unwrap_or_default()
}

/// The labels by which a Job without a manual selector knows its pods.
fn generated_labels(job: &Value) -> Value {
    let (name, uid) = (job.name(), job.str_at("metadata.uid"));
    json!({"job-name": name, "batch.kubernetes.io/job-name": name, "controller-uid": uid, UID_LABEL: uid})
}

fn inherit_labels(job: &mut Value) {
    if !job.has("metadata.labels") && job.has(POD_LABELS) {
        job.set_at("metadata.labels", job.at(POD_LABELS).clone());
    }
}

struct Job;

impl Strategy for Job {
    fn default(&self, job: &mut Value) {
        inherit_labels(job);
        let spec = job.ensure("spec");
        if !spec.has("parallelism") {
            spec.or_set("parallelism", 1).or_set("completions", 1);
        }
        let retries = if spec.has("backoffLimitPerIndex") { i32::MAX } else { 6 };
        let replacement = if spec.has("podFailurePolicy") { "Failed" } else { "TerminatingOrFailed" };
        spec.or_set("backoffLimit", retries).or_set("podReplacementPolicy", replacement);
        spec.or_set("completionMode", "NonIndexed").or_set("suspend", false).or_set("manualSelector", false);
        job_spec::default(spec);
    }

    fn prepare_create(&self, job: &mut Value, context: Context) {
        self.prepare_update(job, &Value::Null, context);
        let has_pod_labels = job.has(POD_LABELS);
        if !job.bool_at("spec.manualSelector") {
            let labels = generated_labels(job);
            for (key, value) in labels.entries_at("") {
                job.ensure_object(POD_LABELS).entry(key).or_insert_with(|| value.clone());
            }
            job.ensure_object("spec.selector.matchLabels").entry(UID_LABEL).or_insert(labels[UID_LABEL].clone());
        }
        if has_pod_labels {
            inherit_labels(job);
        }
    }

    fn prepare_update(&self, job: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(job, old, "spec.template", context);
    }

    fn validate(&self, job: Field, context: Context) {
        validate_job(job, context);
        job.when(job.has("spec.selector") && !job.bool_at("spec.manualSelector")).check(validate_generated_selector);
    }

    fn validate_update(&self, job: Field, old: &Value, context: Context) {
        self.validate(job, context);
        let spec = job.field("spec");
        for name in IMMUTABLE {
            spec.keeps(name, old.at("spec"));
        }
        let completions = spec.field("completions").if_changed(old.at("spec.completions"));
        if is_indexed(&spec) {
            let in_step = completions.is_null() || completions.value == spec.at("parallelism");
            completions.must(in_step, "can only be modified in tandem with spec.parallelism");
        } else {
            completions.invalid("field is immutable");
        }
        let is_gang = context.gates.enabled("WorkloadWithJob") && forms_gang(old.at("spec"));
        let parallelism = spec.field("parallelism").if_changed(old.at("spec.parallelism"));
        parallelism.when(is_gang).invalid("cannot change parallelism for a Job that is scheduled as a gang");
        spec.field("template").if_changed(old.at("spec.template")).check(|it| validate_new_template(it, old, context));
    }

    fn validate_subresource(&self, job: Field, old: &Value, _: Context) {
        super::job_status::validate(job, old);
    }

    fn warn(&self, job: Field, old: &Value) {
        job.when(old.is_null()).check(apps::warn_of_name);
        job_spec::warn(job.field("spec"), old.at("spec"));
    }

    fn canonicalize(&self, job: &mut Value) {
        inherit_labels(job);
    }
}

/// Whether the controller gives the Job a PodGroup, whose size is fixed.
fn forms_gang(spec: &Value) -> bool {
    let runs_at_once = spec.int_at("parallelism") > 1 && spec.at("completions") == spec.at("parallelism");
    is_indexed(spec) && runs_at_once && !spec.has("template.spec.schedulingGroup")
}

fn validate_job(job: Field, context: Context) {
    let spec = job.field("spec");
    job_spec::validate(spec, context);
    let selector = spec.field("selector").require_set("").check(validate_label_selector);
    if let Ok(parsed) = Selector::from_json(selector.value) {
        apps::validate_selected(spec.field("template"), &parsed);
    }
    if is_indexed(&spec) && spec.int_at("completions") > 0 {
        let hostname = format!("{}-{}", job.name(), spec.int_at("completions") - 1);
        let fault = format!("will not able to create pod with invalid DNS label: {hostname}");
        job.field("metadata.name").must(names::is_dns_label(&hostname), &fault);
    }
}

/// Finds labels and terms of the user's own that stood in the way of the generated ones.
fn validate_generated_selector(job: Field) {
    let expected = generated_labels(&job);
    for (key, value) in expected.entries_at("") {
        let rule = format!("must be '{}'", value.str_at(""));
        let label = job.field(POD_LABELS).key(key).require_set(&rule);
        label.must(label.value == value, &rule);
    }
    let selector = job.optional("spec.selector");
    let matches = Selector::from_json(selector.value).ok().is_none_or(|parsed| parsed.matches(&expected));
    selector.must(matches, "`selector` not auto-generated");
}

/// A template can change only while the Job is suspended and has no pods, and only in placement and resources.
fn validate_new_template(template: Field, old: &Value, context: Context) {
    let (suspended, started) = (old.bool_at("spec.suspend"), old.has("status.startTime"));
    let is_idle = suspended && (!started || is_true(old, "Suspended")) && old.int_at("status.active") == 0;
    let may_move = match context.gates.enabled("MutableSchedulingDirectivesForSuspendedJobs") {
        true => is_idle,
        false => suspended && !started,
    };
    let may_resize = is_idle && context.gates.enabled("MutablePodResourcesForSuspendedJobs");
    let fixed_part = |template: &Value| {
        let mut template = template.clone();
        if may_move {
            PLACEMENT.iter().for_each(|path| template.set_at(path, Value::Null));
        }
        for list in ["spec.containers", "spec.initContainers"].into_iter().filter(|_| may_resize) {
            template.each(list, |container| drop(container.remove_at("resources")));
        }
        template
    };
    let (new, old) = (fixed_part(&template), fixed_part(old.at("spec.template")));
    match may_resize {
        true => template.field("spec").must(new.at("spec") == old.at("spec"), "field is immutable"),
        false => template.must(new == old, "field is immutable"),
    };
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, with};

    #[test]
    fn the_selector_is_generated_unless_it_is_manual() {
        let stored = create(&RESOURCE, with(&example(), "/metadata/uid", json!("u")));
        assert_eq!(stored.at("metadata.labels"), &generated_labels(&stored));
        assert_eq!(row(&RESOURCE, &stored), "a|Running|0/1||5m|c|perl|batch.kubernetes.io/controller-uid=u");
        #[rustfmt::skip]
        check_creates(&RESOURCE, example(), &[
            ("/spec/manualSelector",                    json!(true), &["spec.selector Required", "spec.template.metadata.labels Invalid"]),
            ("/spec/template/metadata/labels/job-name", json!("b"),  &["spec.template.metadata.labels[job-name] Invalid"]),
        ]);
    }

    #[test]
    fn policies() {
        let rule = |rule| json!({"rules": [rule]});
        let codes = |values| rule(json!({"action": "Ignore", "onExitCodes": {"operator": "In", "values": values}}));
        #[rustfmt::skip]
        check_creates(&RESOURCE, with(&example(), "/spec/completionMode", json!("Indexed")), &[
            ("/metadata/name",                    json!("a.b"),                           &["metadata.name Invalid"]),
            ("/spec/parallelism",                 json!(2),                               &["spec.completions Required"]),
            ("/spec/maxFailedIndexes",            json!(1),                               &["spec.backoffLimitPerIndex Required"]),
            ("/spec/managedBy",                   json!("me"),                            &["spec.managedBy Invalid"]),
            ("/spec/template/spec/restartPolicy", json!(null),                            &["spec.template.spec.restartPolicy Required"]),
            ("/spec/successPolicy",               rule(json!({"succeededIndexes": "1"})), &["spec.successPolicy.rules[0].succeededIndexes Invalid"]),
            ("/spec/podFailurePolicy",            rule(json!({"action": "Count"})),       &["spec.podFailurePolicy.rules[0] Invalid"]),
            ("/spec/podFailurePolicy",            codes([1, 2]),                          &[]),
            ("/spec/podFailurePolicy",            codes([2, 1]),                          &["spec.podFailurePolicy.rules[0].onExitCodes.values Invalid"]),
        ]);
    }

    #[test]
    fn only_a_suspended_job_can_be_placed_and_resized() {
        let (zone, cpu) =
            ("/spec/template/spec/nodeSelector/zone", "/spec/template/spec/containers/0/resources/limits/cpu");
        #[rustfmt::skip]
        check_updates(&RESOURCE, &create(&RESOURCE, example()), "", &[
            (zone,                json!("a"), &["spec.template Invalid"]),
            (cpu,                 json!("1"), &["spec.template Invalid"]),
            ("/spec/completions", json!(2),   &["spec.completions Invalid"]),
            ("/spec/parallelism", json!(2),   &[]),
        ]);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &create(&RESOURCE, with(&example(), "/spec/suspend", json!(true))), "", &[
            (zone,                                     json!("a"), &[]),
            (cpu,                                      json!("1"), &[]),
            ("/spec/template/spec/containers/0/image", json!("b"), &["spec.template.spec Invalid"]),
        ]);
    }
}
