//! Node.

use std::collections::BTreeSet;

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use super::resource_list;
use crate::defaults::{Defaults, sync_with_list};
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, SelectableField, Strategy, Subresource, table};

/// What a taint can do to pods.
pub const TAINT_EFFECTS: &[&str] = &["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// Where taints were kept before there was a field for them.
const TAINTS_ANNOTATION: &str = "scheduler.alpha.kubernetes.io/taints";

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    short_names: &["no"],
    subresources: &[Subresource::proxy("NodeProxyOptions"), Subresource::STATUS],
    keeps_status_on_create: true,
    selectable_fields: &[SelectableField::at(&["spec.unschedulable"]).or("false")],
    columns: &[
        Column::NAME,
        Column::text("Status", "Whether the node can run pods.", readiness),
        Column::text("Roles", "The roles that its labels give it.", roles),
        Column::AGE,
        Column::string("Version", "The version of its node agent.", "status.nodeInfo.kubeletVersion"),
        Column::text("Internal-IP", "Its address in the cluster.", |node| address(node, "InternalIP")).wide(),
        Column::text("External-IP", "Its address from outside.", |node| address(node, "ExternalIP")).wide(),
        Column::string_or("OS-Image", "Its operating system.", "status.nodeInfo.osImage", "<unknown>").wide(),
        Column::string_or("Kernel-Version", "Its kernel.", "status.nodeInfo.kernelVersion", "<unknown>").wide(),
        Column::string_or(
            "Container-Runtime",
            "What runs its containers.",
            "status.nodeInfo.containerRuntimeVersion",
            "<unknown>",
        )
        .wide(),
    ],
    ..Resource::new(super::V1, "Node", "nodes", &Node)
};

fn readiness(node: &Value) -> String {
    let state = match table::condition(node, "Ready") {
        Value::Null => "Unknown",
        ready if ready.str_at("status") == "True" => "Ready",
        _ => "NotReady",
    };
    if node.bool_at("spec.unschedulable") { format!("{state},SchedulingDisabled") } else { state.to_owned() }
}

fn roles(node: &Value) -> String {
    let by_key = node.entries_at("metadata.labels").filter_map(|(key, _)| key.strip_prefix("node-role.kubernetes.io/"));
    let roles: BTreeSet<_> = by_key.chain(node.label("kubernetes.io/role")).filter(|role| !role.is_empty()).collect();
    table::or(table::join(roles, ","), "<none>")
}

fn address(node: &Value, address_type: &str) -> String {
    let address = node.items_at("status.addresses").iter().find(|address| address.str_at("type") == address_type);
    address.map_or("<none>", |address| address.str_at("address")).to_owned()
}

struct Node;

impl Strategy for Node {
    fn default(&self, node: &mut Value) {
        sync_with_list(node, "spec.podCIDR", "spec.podCIDRs", "");
        node.round_resources("status.capacity").round_resources("status.allocatable");
        if let Some(capacity) = node.opt_at("status.capacity").filter(|_| !node.has("status.allocatable")) {
            node.set_at("status.allocatable", capacity.clone());
        }
    }

    fn prepare_create(&self, node: &mut Value, context: Context) {
        self.prepare_update(node, &Value::Null, context);
    }

    fn prepare_update(&self, node: &mut Value, old: &Value, context: Context) {
        // Dynamic configuration of the kubelet was removed.
        for path in ["spec.configSource", "status.config"].into_iter().filter(|path| !old.has(path)) {
            node.remove_at(path);
        }
        context.drop_gated("NodeDeclaredFeatures", "status.declaredFeatures", node, old);
    }

    fn validate(&self, node: Field, context: Context) {
        let swap = node.optional("status.nodeInfo.swap.capacity").rooted_at("metadata.nodeSwapStatus.capacity");
        swap.must(swap.int() > 0, "must be greater than zero");
        validate_at_any_time(node, context);
    }

    fn validate_update(&self, node: Field, old: &Value, context: Context) {
        validate_at_any_time(node, context);
        let mut addresses = Seen::new();
        for address in node.each("status.addresses") {
            address.when(!addresses.insert((address.str_at("type"), address.str_at("address")))).duplicate();
        }
        for (path, name) in [("spec.podCIDRs", "podCIDR"), ("spec.providerID", "providerID")] {
            if old.has(path) && node.at(path) != old.at(path) {
                node.field(path).forbidden(&format!("node updates may not change {name} except from \"\" to valid"));
            }
        }
        node.field("spec.externalID").if_changed(old.at("spec.externalID")).forbidden("may not be updated");
    }

    fn validate_subresource(&self, node: Field, old: &Value, context: Context) {
        self.validate_update(node, old, context);
    }

    fn warn(&self, node: Field, _: &Value) {
        node.optional("spec.externalID").warn("this field is deprecated, and is unused by Kubernetes");
        node.each("spec.podCIDRs").for_each(Field::warn_of_range);
    }
}

fn validate_at_any_time(node: Field, context: Context) {
    validate_taints(node.field("spec.taints").rooted_at("metadata.taints"));
    node.optional("metadata.annotations").embedded(TAINTS_ANNOTATION, validate_taints);
    node.optional("metadata.annotations").check(validate_avoided_pods);
    for list in [node.field("status.capacity"), node.field("status.allocatable")] {
        list.value.entries_at("").for_each(|(name, _)| resource_list::validate_amount(name, list.member(name)));
    }
    let ranges = node.optional("spec.podCIDRs");
    ranges.items().for_each(|range| _ = range.legacy_range(range.str(), context));
    ranges.dual_stack(ranges.strings_at(""), "CIDR");
}

/// Each entry of the annotation must name the controller whose pods should keep away.
fn validate_avoided_pods(annotations: Field) {
    const KEY: &str = "scheduler.alpha.kubernetes.io/preferAvoidPods";
    let Some(text) = annotations[KEY].as_str().filter(|text| !text.is_empty()) else { return };
    let parsed = match serde_json::from_str::<Option<serde_json::Map<String, Value>>>(text) {
        Ok(members) => Value::from(members),
        Err(error) => return annotations.field("AvoidPods").invalid_value(KEY, &error.to_string()),
    };
    for entry in annotations.member(KEY).holding(parsed.at("preferAvoidPods")).items() {
        let controller = entry.field("podSignature.podController").renamed("PodSignature").require_set("");
        let is_controller = controller.field("controller").renamed("PodController.Controller");
        is_controller.must(controller.bool_at("controller"), "must point to a controller");
    }
}

fn validate_taints(taints: Field) {
    let mut seen = Seen::new();
    for taint in taints.items() {
        let identity = (taint.field("key").qualified_name().str(), taint.str_at("effect"));
        taint.optional("value").format(names::label_value);
        taint.required("effect").one_of(TAINT_EFFECTS);
        taint.when(!seen.insert(identity)).duplicate();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let taint = json!({"key": "k", "effect": "NoSchedule"});
        let node = json!({
            "metadata": {"labels": {"node-role.kubernetes.io/worker": ""}},
            "spec": {"podCIDR": "10.244.0.0/24", "taints": [taint], "unschedulable": true},
            "status": {"capacity": {"pods": "110"}, "conditions": [{"type": "Ready", "status": "True"}]},
        });
        #[rustfmt::skip]
        check_creates(&RESOURCE, node.clone(), &[
            ("/spec/taints/1",        taint,         &["metadata.taints[1] Duplicate"]),
            ("/spec/podCIDRs",        json!(["10.244.0.0/24", "x"]), &["spec.podCIDRs InternalError", "spec.podCIDRs Invalid", "spec.podCIDRs[1] Invalid"]),
            ("/metadata/annotations/scheduler.alpha.kubernetes.io~1preferAvoidPods", json!("{"), &["metadata.annotations.AvoidPods Invalid"]),
            ("/spec/podCIDR",         json!("x"),    &["spec.podCIDRs[0] Invalid"]),
            ("/status/capacity/pods", json!("500m"), &["status.allocatable.pods Invalid", "status.capacity.pods Invalid"]),
        ]);
        let stored = create(&RESOURCE, node);
        assert_eq!(stored.at("spec.podCIDRs"), &json!(["10.244.0.0/24"]));
        assert!(row(&RESOURCE, &stored).starts_with("a|Ready,SchedulingDisabled|worker|5m||<none>|"));
        #[rustfmt::skip]
        check_updates(&RESOURCE, &stored, "", &[
            ("/spec/podCIDR",    json!("10.244.1.0/24"), &["spec.podCIDRs Forbidden"]),
            ("/spec/providerID", json!("first"),         &[]),
        ]);
    }
}
