//! ControllerRevision.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::{Column, Context, Field, Resource, Strategy};

pub const RESOURCE: Resource = Resource {
    columns: &[
        Column::NAME,
        Column::text("Controller", "The object whose history this is.", controller),
        Column::integer("Revision", "Its place in that history.", "revision").typed("string"),
        Column::AGE,
    ],
    verbatim_paths: &["data"],
    ..Resource::new(super::V1, "ControllerRevision", "controllerrevisions", &ControllerRevision)
};

fn controller(revision: &Value) -> String {
    let mut owners = revision.items_at("metadata.ownerReferences").iter();
    let Some(owner) = owners.find(|owner| owner.bool_at("controller")) else { return "<none>".to_owned() };
    let (kind, name) = (owner.str_at("kind").to_lowercase(), owner.str_at("name"));
    match owner.str_at("apiVersion").split_once('/') {
        Some((group, _)) => format!("{kind}.{group}/{name}"),
        None => format!("{kind}/{name}"),
    }
}

struct ControllerRevision;

impl Strategy for ControllerRevision {
    fn validate(&self, revision: Field, _: Context) {
        revision.field("revision").non_negative();
        let data = revision.field("data").require_set("data is mandatory");
        data.when(!data.is_object()).missing("data must be a valid JSON object");
    }

    fn validate_update(&self, revision: Field, old: &Value, _: Context) {
        revision.keeps("data", old).field("revision").non_negative();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let owner = json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "u", "controller": true});
        let revision = json!({"metadata": {"ownerReferences": [owner]}, "data": {"a": 1}, "revision": 2});
        check_creates(&RESOURCE, revision.clone(), &[("/data", json!([1]), &["data Required"])]);
        let stored = create(&RESOURCE, revision);
        assert_eq!(row(&RESOURCE, &stored), "a|daemonset.apps/d|2|5m");
        check_updates(
            &RESOURCE,
            &stored,
            "",
            &[("/data/a", json!(2), &["data Invalid"]), ("/revision", json!(3), &[])],
        );
    }
}
