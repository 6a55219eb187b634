//! Lets `kubectl apply --server-side` take over from client-side apply, and hand back to it.

use serde_json::Value;

use super::Context;
use super::diff::Diff;
use super::fields::FieldSet;
use super::schema::Schema;
use crate::tree::escape_like_go;

const KUBECTL: &str = "kubectl";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const MAX_ANNOTATION_BYTES: usize = 256 << 10;

fn last_applied<'a>(context: &Context<'_>, object: &'a Value) -> Option<&'a str> {
    let text = object["metadata"]["annotations"][LAST_APPLIED].as_str();
    text.filter(|text| context.manager == KUBECTL && !text.is_empty())
}

/// The fields that kubectl may take without force: those that it applied last and that nobody has changed since.
pub(super) fn inherited_fields(context: &Context<'_>, live: &Value) -> FieldSet {
    let applied = last_applied(context, live).and_then(|text| serde_json::from_str::<Value>(text).ok());
    let Some(applied) = applied.filter(|applied| applied["apiVersion"] == context.api_version) else {
        return FieldSet::default();
    };
    let mut fields = FieldSet::stated_in(Schema::of(context.ty), &applied);
    Diff::between(context.ty, &applied, live, &[]).take_from(&mut fields);
    fields
}

/// Keeps the annotation current if `object` has it, so that a later client-side apply computes the right patch.
pub(super) fn refresh_annotation(context: &Context<'_>, object: &mut Value, mut config: Value) {
    if last_applied(context, object).is_none() {
        return;
    }
    if let Some(Value::Object(annotations)) = config.pointer_mut("/metadata/annotations") {
        annotations.remove(LAST_APPLIED);
    }
    let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") else { return };
    annotations.insert(LAST_APPLIED.to_owned(), escape_like_go(format!("{config}\n")).into());
    let bytes: usize = annotations.iter().map(|(key, value)| key.len() + value.as_str().map_or(0, str::len)).sum();
    if bytes > MAX_ANNOTATION_BYTES {
        annotations.remove(LAST_APPLIED);
    }
}
