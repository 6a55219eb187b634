//! CronJob.

use keelson_primitives::JsonExt;
use keelson_rules::Schedule;
use serde_json::Value;

use super::job_spec;
use crate::defaults::Defaults;
use crate::groups::apps;
use crate::groups::core::pod;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

pub const RESOURCE: Resource = Resource {
    short_names: &["cj"],
    categories: &["all"],
    subresources: &[Subresource::STATUS],
    generation_tracks: &["spec"],
    columns: &[
        Column::NAME,
        Column::string("Schedule", "When it runs.", "spec.schedule"),
        Column::string_or("Timezone", "The zone of the schedule.", "spec.timeZone", "<none>"),
        Column::text("Suspend", "Whether it starts no more Jobs.", |cron| {
            if cron.bool_at("spec.suspend") { "True" } else { "False" }.to_owned()
        })
        .typed("boolean"),
        Column::count("Active", "The Jobs that are running.", |cron| cron.items_at("status.active").len() as i64),
        Column::timed("Last Schedule", "The time since it last started a Job.", |cron, now| {
            cron.opt_at("status.lastScheduleTime").map_or("<none>".to_owned(), |then| table::age(then, now))
        }),
        Column::AGE,
        Column::text("Containers", "Their names.", |cron| table::containers(cron.at(POD).at("spec"), "name")).wide(),
        Column::text("Images", "Their images.", |cron| table::containers(cron.at(POD).at("spec"), "image")).wide(),
        Column::text("Selector", "The labels of its pods.", |cron| table::selector(cron.at(JOB).at("selector"))).wide(),
    ],
    ..Resource::new(super::V1, "CronJob", "cronjobs", &CronJob)
};

const JOB: &str = "spec.jobTemplate.spec";
const POD: &str = "spec.jobTemplate.spec.template";
/// The name of a Job adds eleven characters, and must fit in a label.
const MAX_NAME_BYTES: usize = 52;
const ZONE_IN_SCHEDULE: &str = "cannot use TZ or CRON_TZ in schedule, use timeZone field instead";

struct CronJob;

impl Strategy for CronJob {
    fn default(&self, cron: &mut Value) {
        let spec = cron.within(JOB, job_spec::default).ensure("spec");
        spec.or_set("concurrencyPolicy", "Allow").or_set("suspend", false);
        spec.or_set("successfulJobsHistoryLimit", 3).or_set("failedJobsHistoryLimit", 1);
    }

    fn prepare_create(&self, cron: &mut Value, context: Context) {
        self.prepare_update(cron, &Value::Null, context);
    }

    fn prepare_update(&self, cron: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(cron, old, POD, context);
    }

    fn validate(&self, cron: Field, context: Context) {
        cron.field("metadata.name").must(cron.name().len() <= MAX_NAME_BYTES, "must be no more than 52 characters");
        self.validate_update(cron, &Value::Null, context);
    }

    fn validate_update(&self, cron: Field, old: &Value, context: Context) {
        let spec = cron.field("spec");
        validate_schedule(spec, old.at("spec"));
        for count in ["startingDeadlineSeconds", "successfulJobsHistoryLimit", "failedJobsHistoryLimit"] {
            spec.optional(count).non_negative();
        }
        spec.field("concurrencyPolicy").one_of(&["Allow", "Forbid", "Replace"]);
        let job = cron.field(JOB);
        job_spec::validate(job, context);
        job.optional("selector").invalid("`selector` will be auto-generated");
        job.field("manualSelector").unless_empty().holding(&"true".into()).not_supported(&["nil", "false"]);
    }

    fn warn(&self, cron: Field, old: &Value) {
        cron.when(old.is_null()).check(apps::warn_of_name);
        job_spec::warn(cron.field(JOB), old.at(JOB));
        let schedule = cron.field("spec.schedule");
        schedule.when(schedule.str().contains("TZ")).warn(ZONE_IN_SCHEDULE);
    }
}

fn validate_schedule(spec: Field, old: &Value) {
    let (schedule, zone) = (spec.required("schedule"), spec.optional("timeZone"));
    if let Err(fault) = Schedule::parse(schedule.str(), None) {
        schedule.invalid(&fault.to_string());
    }
    // A zone in the schedule was once allowed, and those who have one may keep it.
    let with_zone = schedule.when(schedule.str().contains("TZ"));
    match old.str_at("schedule").contains("TZ") {
        true => with_zone.must(zone.is_null(), "cannot use both timeZone field and TZ or CRON_TZ in schedule"),
        false => with_zone.must(false, ZONE_IN_SCHEDULE),
    };
    zone.if_changed(old.at("timeZone")).check(|zone| match Schedule::check_zone(zone.str()) {
        Ok(()) => {}
        Err(_) if zone.is_empty() => zone.invalid("timeZone must be nil or non-empty string"),
        Err(fault) => zone.invalid(&fault.to_string()),
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let cron = json!({"spec": {"schedule": "@daily", "jobTemplate": super::super::example()}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, cron.clone(), &[
            ("/metadata/name",                  json!("a".repeat(53)),  &["metadata.name Invalid"]),
            ("/spec/schedule",                  json!("* * *"),         &["spec.schedule Invalid"]),
            ("/spec/schedule",                  json!("TZ=UTC @daily"), &["spec.schedule Invalid"]),
            ("/spec/timeZone",                  json!("Asia/Tokyo"),    &[]),
            ("/spec/timeZone",                  json!("Local"),         &["spec.timeZone Invalid"]),
            ("/spec/jobTemplate/spec/selector", json!({}),              &["spec.jobTemplate.spec.selector Invalid"]),
        ]);
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, cron)), "a|@daily|<none>|False|0|<none>|5m|c|perl|<none>");
    }
}
