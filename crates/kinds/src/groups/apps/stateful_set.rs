//! StatefulSet.

use keelson_primitives::{JsonExt, Selector, names};
use serde_json::{Value, json};

use crate::defaults::Defaults;
use crate::groups::core::{claim_spec, pod};
use crate::validation::Seen;
use crate::validation::selector::{self, validate_label_selector};
use crate::{Column, Context, Field, Resource, Scalable, Strategy, Subresource};

pub const RESOURCE: Resource = Resource {
    short_names: &["sts"],
    categories: &["all"],
    subresources: &[Subresource::SCALE, Subresource::STATUS],
    scale: Some(Scalable::WORKLOAD),
    generation_tracks: &["spec"],
    name_format: names::dns_label,
    columns: &[
        Column::NAME,
        Column::text("Ready", "Ready pods, out of those wanted.", |set| {
            format!("{}/{}", set.int_at("status.readyReplicas"), set.int_at("spec.replicas"))
        }),
        Column::AGE,
        super::CONTAINERS,
        super::IMAGES,
    ],
    ..Resource::new(super::V1, "StatefulSet", "statefulsets", &StatefulSet)
};

const RETENTION: &str = "persistentVolumeClaimRetentionPolicy";
const IMMUTABLE: [&str; 4] = ["podManagementPolicy", "selector", "serviceName", "volumeClaimTemplates"];

struct StatefulSet;

impl Strategy for StatefulSet {
    fn default(&self, set: &mut Value) {
        let spec = set.ensure("spec");
        spec.or_set("replicas", 1).or_set("revisionHistoryLimit", 10).or_set("podManagementPolicy", "OrderedReady");
        spec.ensure(RETENTION).or_set("whenDeleted", "Retain").or_set("whenScaled", "Retain");
        let strategy = spec.ensure("updateStrategy");
        if !strategy.has("type") {
            strategy.or_set("type", "RollingUpdate").or_set("rollingUpdate", json!({}));
        }
        if strategy.str_at("type") == "RollingUpdate" {
            strategy.within("rollingUpdate", |rolling| _ = rolling.or_set("partition", 0));
        }
        spec.within("template", pod::default_template).each("volumeClaimTemplates", |claim| {
            claim.set_at("apiVersion", "v1");
            claim.set_at("kind", "PersistentVolumeClaim");
            claim.within("spec", claim_spec::default).or_set("status.phase", "Pending");
            claim.round_resources("status.capacity").round_resources("status.allocatedResources");
        });
    }

    fn prepare_create(&self, set: &mut Value, context: Context) {
        self.prepare_update(set, &Value::Null, context);
    }

    fn prepare_update(&self, set: &mut Value, old: &Value, context: Context) {
        pod::drop_gated_template_fields(set, old, "spec.template", context);
        context.drop_gated("MaxUnavailableStatefulSet", "spec.updateStrategy.rollingUpdate.maxUnavailable", set, old);
        if context.gates.enabled("MaxUnavailableStatefulSet") {
            set.within("spec.updateStrategy.rollingUpdate", |rolling| _ = rolling.or_set("maxUnavailable", 1));
        }
    }

    fn validate(&self, set: Field, context: Context) {
        let spec = set.field("spec");
        validate_spec(spec, context);
        spec.field("serviceName").unless_empty().dns_label();
        spec.each("volumeClaimTemplates").for_each(|claim| claim_spec::validate(claim.field("spec")));
    }

    fn validate_update(&self, set: Field, old: &Value, context: Context) {
        let spec = set.field("spec");
        validate_spec(spec, context);
        spec.when(IMMUTABLE.iter().any(|name| spec.at(name) != old.at("spec").at(name))).forbidden(
            "updates to statefulset spec for fields other than 'replicas', 'ordinals', 'template', 'updateStrategy', \
             'revisionHistoryLimit', 'persistentVolumeClaimRetentionPolicy' and 'minReadySeconds' are forbidden",
        );
    }

    fn validate_subresource(&self, set: Field, old: &Value, _: Context) {
        let parts = ["readyReplicas", "currentReplicas", "updatedReplicas", "availableReplicas"];
        super::validate_replica_counts(set.field("status"), &parts);
        super::validate_collisions(set, old);
    }

    fn warn(&self, set: Field, old: &Value) {
        pod::warn_of_template(set.field("spec").if_changed(old.at("spec")).field("template"));
        let limit = set.field("spec.revisionHistoryLimit");
        limit
            .when(limit.int() < 0)
            .warn("a negative value retains all historical revisions; a value >= 0 is recommended");
    }
}

fn validate_spec(spec: Field, context: Context) {
    for count in ["replicas", "minReadySeconds", "ordinals.start"] {
        spec.optional(count).non_negative();
    }
    let policy = spec.field("podManagementPolicy");
    policy.must(matches!(policy.str(), "OrderedReady" | "Parallel"), "must be 'OrderedReady' or 'Parallel'");
    validate_strategy(spec.field("updateStrategy"));
    for occasion in ["whenDeleted", "whenScaled"] {
        spec.optional(RETENTION).field(occasion).one_of(&["Retain", "Delete"]);
    }
    let selector = spec.field("selector");
    selector
        .require_set("")
        .check(validate_label_selector)
        .must(!selector::is_empty(selector), "empty selector is invalid for statefulset");
    let template = spec.field("template");
    super::validate_runs_forever(template, "StatefulSet");
    let Ok(parsed) = Selector::from_json(selector.value) else { return selector.invalid("invalid label selector") };
    super::validate_selected(template, &parsed);
    pod::validate_template(template.holding(&as_instantiated(&spec)), context);
}

/// The template as the controller uses it: it names the host itself, and adds a volume for each claim.
fn as_instantiated(spec: &Value) -> Value {
    let mut template = spec.at("template").clone();
    template.remove_at("spec.hostname");
    template.remove_at("spec.subdomain");
    let mut claimed = Seen::new();
    let claims = spec.items_at("volumeClaimTemplates").iter().map(JsonExt::name).filter(|name| claimed.insert(*name));
    let mut volumes: Vec<_> =
        claims.map(|name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}})).collect();
    let own = spec.items_at("template.spec.volumes").iter();
    volumes.extend(own.filter(|volume| !claimed.contains(volume.str_at("name"))).cloned());
    template.set_at("spec.volumes", volumes);
    template
}

fn validate_strategy(strategy: Field) {
    let rolling = strategy.optional("rollingUpdate");
    match strategy.str_at("type") {
        "OnDelete" => rolling.invalid("only allowed for updateStrategy 'RollingUpdate'"),
        "RollingUpdate" => {
            rolling.optional("partition").non_negative();
            let unavailable = rolling.optional("maxUnavailable").count_or_percent().at_most_100_percent();
            unavailable.must(super::amount(unavailable) != 0, "cannot be 0");
        }
        _ => strategy.invalid("must be 'RollingUpdate' or 'OnDelete'"),
    }
}

#[cfg(test)]
mod tests {
    use super::super::example;
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, with};

    #[test]
    fn rules() {
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let set = with(&example(), "/spec/volumeClaimTemplates", json!([{"metadata": {"name": "d"}, "spec": claim}]));
        let set =
            with(&set, "/spec/template/spec/containers/0/volumeMounts", json!([{"name": "d", "mountPath": "/d"}]));
        #[rustfmt::skip]
        check_creates(&RESOURCE, set.clone(), &[
            ("/metadata/name",               json!("a.b"), &["metadata.name Invalid"]),
            ("/spec/serviceName",            json!("a.b"), &["spec.serviceName Invalid"]),
            ("/spec/template/spec/hostname", json!("?"),   &[]),
            ("/spec/volumeClaimTemplates",   json!(null),  &["spec.template.spec.containers[0].volumeMounts[0].name NotFound"]),
            ("/spec/updateStrategy/rollingUpdate/partition", json!(-1), &["spec.updateStrategy.rollingUpdate.partition Invalid"]),
        ]);
        let stored = create(&RESOURCE, set);
        assert_eq!(row(&RESOURCE, &stored), "a|0/1|5m|c|nginx");
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/replicas",            json!(3),          &[]),
            ("/spec/serviceName",         json!("b"),        &["spec Forbidden"]),
            ("/spec/updateStrategy/type", json!("OnDelete"), &["spec.updateStrategy.rollingUpdate Invalid"]),
        ]);
    }
}
