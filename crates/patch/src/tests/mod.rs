//! Tests of the crate through its public interface, and the helpers that they share.

mod apply;
mod laws;
mod patches;
mod update;

use keelson_primitives::Status;
use keelson_schema::{Catalog, Type, normalize};
use serde_json::{Value, json};

use crate::managed::{self, Context};
use crate::merge_patch;

const EARLY: &str = "2026-01-01T00:00:00Z";
const LATE: &str = "2026-01-02T00:00:00Z";

fn deployment_type() -> Type<'static> {
    Catalog::builtin().kind("apps", "v1", "Deployment").unwrap()
}

fn by(manager: &str) -> Context<'_> {
    let (ty, api_version) = (deployment_type(), "apps/v1");
    Context { ty, api_version, manager, subresource: "", now: EARLY, reset_fields: &["status"], versions: None }
}

/// A Deployment with only its name and `fields`.
fn deployment(fields: Value) -> Value {
    let mut object = fields;
    (object["apiVersion"], object["kind"], object["metadata"]["name"]) =
        ("apps/v1".into(), "Deployment".into(), "d".into());
    object
}

fn with_containers(containers: Value) -> Value {
    deployment(json!({"spec": {"template": {"spec": {"containers": containers}}}}))
}

fn containers(object: &Value) -> &Value {
    &object["spec"]["template"]["spec"]["containers"]
}

fn normal(context: &Context<'_>, mut object: Value) -> Value {
    normalize(context.ty, &mut object).unwrap();
    object
}

fn create(context: &Context<'_>, object: Value) -> Value {
    let mut object = normal(context, object);
    managed::update(context, None, &mut object);
    object
}

/// Updates `live` with a merge patch.
fn edit(context: &Context<'_>, live: &Value, patch: Value) -> Value {
    let mut object = live.clone();
    merge_patch(&mut object, patch).unwrap();
    let mut object = normal(context, object);
    managed::update(context, Some(live), &mut object);
    object
}

fn try_apply(context: &Context<'_>, live: Option<&Value>, config: Value, force: bool) -> Result<Value, Status> {
    managed::apply(context, live, config, force).map(|object| normal(context, object))
}

fn applied(context: &Context<'_>, live: Option<&Value>, config: Value) -> Value {
    try_apply(context, live, config, false).unwrap()
}

fn entries(object: &Value) -> &[Value] {
    object["metadata"]["managedFields"].as_array().map_or(&[], Vec::as_slice)
}

fn managers(object: &Value) -> Vec<&str> {
    entries(object).iter().map(|entry| entry["manager"].as_str().unwrap()).collect()
}

fn entry_of<'a>(object: &'a Value, manager: &str) -> &'a Value {
    entries(object).iter().find(|entry| entry["manager"] == manager).unwrap_or(&Value::Null)
}

fn fields_of<'a>(object: &'a Value, manager: &str) -> &'a Value {
    &entry_of(object, manager)["fieldsV1"]
}
