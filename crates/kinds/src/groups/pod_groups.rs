//! `scheduling.k8s.io/v1alpha2`: PodGroup and Workload. The catalog's tags state nearly all of their rules.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::validation::metadata;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

const VERSION: (&str, &str) = ("scheduling.k8s.io", "v1alpha2");
const WORKLOAD_NAME: &str = "spec.podGroupTemplateRef.workload.workloadName";

pub const RESOURCES: &[Resource] = &[
    Resource {
        gate: Some("GenericWorkload"),
        subresources: &[Subresource::STATUS],
        columns: &[
            Column::NAME,
            Column::text("Policy", "Whether its pods are placed all or nothing.", policy),
            Column::string_or("Workload", "The Workload that it was made from.", WORKLOAD_NAME, "<none>"),
            Column::text("Status", "How far its scheduling has come.", progress),
            Column::AGE,
        ],
        ..Resource::new(VERSION, "PodGroup", "podgroups", &PodGroup)
    },
    Resource {
        gate: Some("GenericWorkload"),
        columns: &[Column::NAME, Column::AGE],
        ..Resource::new(VERSION, "Workload", "workloads", &Workload)
    },
];

/// The fields that a group's spec and a template both have, and that need a further gate.
const GATED: [(&str, &str); 5] = [
    ("TopologyAwareWorkloadScheduling", "schedulingConstraints"),
    ("DRAWorkloadResourceClaims", "resourceClaims"),
    ("WorkloadAwarePreemption", "disruptionMode"),
    ("WorkloadAwarePreemption", "priorityClassName"),
    ("WorkloadAwarePreemption", "priority"),
];

fn drop_gated(spec: &mut Value, old: &Value, context: Context) {
    GATED.iter().for_each(|(gate, field)| context.drop_gated(gate, field, spec, old));
}

fn policy(group: &Value) -> String {
    if group.has("spec.schedulingPolicy.gang") { "Gang" } else { "Basic" }.into()
}

fn progress(group: &Value) -> String {
    let disruption = table::condition(group, "DisruptionTarget");
    match table::condition(group, "PodGroupScheduled").str_at("status") {
        _ if disruption.str_at("status") == "True" => disruption.str_at("reason"),
        "True" => "Scheduled",
        "False" => "Unschedulable",
        _ => "Pending",
    }
    .into()
}

struct PodGroup;

impl Strategy for PodGroup {
    fn default(&self, group: &mut Value) {
        group.ensure("spec").or_set("disruptionMode", "Pod");
    }

    fn prepare_create(&self, group: &mut Value, context: Context) {
        drop_gated(group.ensure("spec"), &Value::Null, context);
    }

    fn prepare_update(&self, group: &mut Value, old: &Value, context: Context) {
        drop_gated(group.ensure("spec"), old.at("spec"), context);
        if context.subresource == "status" {
            metadata::keep_for_status(group, old);
            context.drop_gated("DRAWorkloadResourceClaims", "status.resourceClaimStatuses", group, old);
        }
    }

    fn validate(&self, _: Field, _: Context) {}

    fn validate_subresource(&self, group: Field, _: &Value, _: Context) {
        metadata::validate_conditions(group.field("status.conditions"));
        for status in group.each("status.resourceClaimStatuses") {
            let name = status.field("name");
            let is_known = group.items_at("spec.resourceClaims").iter().any(|claim| claim.str_at("name") == name.str());
            name.must(is_known, "must match the name of an entry in `spec.resourceClaims`");
        }
    }
}

struct Workload;

impl Strategy for Workload {
    fn prepare_create(&self, workload: &mut Value, context: Context) {
        self.prepare_update(workload, &Value::Null, context);
    }

    fn prepare_update(&self, workload: &mut Value, old: &Value, context: Context) {
        let before = old.items_at("spec.podGroupTemplates");
        for (index, template) in workload.items_at_mut("spec.podGroupTemplates").iter_mut().enumerate() {
            drop_gated(template, before.get(index).unwrap_or(&Value::Null), context);
            // Go writes this field even when it is unset.
            template.ensure("schedulingConstraints");
        }
    }

    fn validate(&self, _: Field, _: Context) {}
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};

    #[test]
    fn a_group_has_one_policy_for_good() {
        let resource = &RESOURCES[0];
        let group = json!({"spec": {"schedulingPolicy": {"gang": {"minCount": 2}}, "priorityClassName": "high"}});
        #[rustfmt::skip]
        check_creates(resource, group.clone(), &[
            ("/spec/schedulingPolicy/gang/minCount", json!(-1), &["spec.schedulingPolicy.gang.minCount Invalid"]),
            ("/spec/schedulingPolicy/gang/minCount", json!(0),  &["spec.schedulingPolicy.gang.minCount Required"]),
            ("/spec/schedulingPolicy/basic",         json!({}), &["spec.schedulingPolicy Invalid"]),
            ("/spec/schedulingPolicy",               json!({}), &["spec.schedulingPolicy Invalid"]),
            ("/spec/podGroupTemplateRef",            json!({}), &["spec.podGroupTemplateRef Invalid"]),
        ]);
        let stored = create(resource, group);
        assert!(!stored.has("spec.priorityClassName") && !stored.has("spec.disruptionMode"), "their gate is off");
        #[rustfmt::skip]
        check_updates(resource, &stored, "", &[
            ("/spec/schedulingPolicy/gang/minCount", json!(3),   &["spec.schedulingPolicy Invalid"]),
            ("/metadata/labels/a",                   json!("b"), &[]),
        ]);
        assert_eq!(row(resource, &stored), "a|Gang|<none>|Pending|5m");
        let placed = json!({"type": "PodGroupScheduled", "status": "True", "reason": "Scheduled",
            "lastTransitionTime": "2026-01-01T00:00:00Z"});
        let placed = update(resource, &stored, "status", "/status/conditions", json!([placed]));
        assert_eq!(row(resource, &placed), "a|Gang|<none>|Scheduled|5m");
    }

    #[test]
    fn a_workload_has_a_few_fixed_templates() {
        let resource = &RESOURCES[1];
        let template = |name: &str| json!({"name": name, "schedulingPolicy": {"basic": {}}});
        let workload = json!({"spec": {"podGroupTemplates": [template("a")]}});
        let nine: Value = (0..9).map(|index| template(&format!("t{index}"))).collect();
        #[rustfmt::skip]
        check_creates(resource, workload.clone(), &[
            ("/spec/podGroupTemplates",   json!([]),             &["spec.podGroupTemplates Required"]),
            ("/spec/podGroupTemplates",   nine,                  &["spec.podGroupTemplates TooMany"]),
            ("/spec/podGroupTemplates/1", template("a"),         &["spec.podGroupTemplates[1] Duplicate"]),
            ("/spec/podGroupTemplates/0", template("A"),         &["spec.podGroupTemplates[0].name Invalid"]),
            ("/spec/controllerRef",       json!({"name": "job"}), &["spec.controllerRef.kind Required"]),
            ("/spec/podGroupTemplates/0/schedulingConstraints", json!({"topology": [{"key": "rack"}]}), &[]),
        ]);
        let fault = ["spec.podGroupTemplates Invalid"];
        check_updates(
            resource,
            &create(resource, workload),
            "",
            &[("/spec/podGroupTemplates/1", template("b"), &fault)],
        );
    }
}
