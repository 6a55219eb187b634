//! Answers the review APIs: who someone is, and what they may do.

use keelson_auth::{Access, Identity, UserInfo};
use keelson_kinds::Resource;
use keelson_primitives::{FieldSelector, JsonExt, Selector, Status, time};
use serde_json::{Value, json};

use crate::call::Call;
use crate::wire::body::Response;
use crate::write::Question;

/// Whether the objects of `resource` are answered here instead of being stored.
pub fn is_review(resource: &Resource) -> bool {
    matches!(resource.group, "authentication.k8s.io" | "authorization.k8s.io")
}

pub async fn create(call: &Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let resource = &call.served.resource;
    let question = Question::of_kind(call, &call.served.api_version, resource.kind)?;
    let mut review = question.read(body, |_| {}).await?;
    review.remove_at("metadata.uid");
    keelson_kinds::validate_review(resource, &review, call.context())?;
    question.admit(&review).await?;

    let spec = review.at("spec");
    let status = match resource.kind {
        "TokenReview" => token_status(call, spec)?,
        "SelfSubjectAccessReview" => access_status(call, &call.user, spec),
        "SelfSubjectRulesReview" => {
            let status = rules_status(call, spec.str_at("namespace"))?;
            review.ensure_object("spec").clear();
            review.ensure_object("metadata").clear();
            status
        }
        "SelfSubjectReview" => {
            review.set_at("metadata", json!({"creationTimestamp": time::now()}));
            json!({"userInfo": describe(&call.user)})
        }
        _ => access_status(call, &subject(spec), spec),
    };
    review.set_at("status", status);
    question.answer(review)
}

fn describe(user: &UserInfo) -> Value {
    json!({"username": user.name, "uid": user.uid, "groups": user.groups, "extra": user.extra})
}

fn owned(list: &Value) -> Vec<String> {
    list.strings_at("").map(str::to_owned).collect()
}

fn subject(spec: &Value) -> UserInfo {
    UserInfo::from(Identity {
        name: spec.str_at("user").to_owned(),
        uid: spec.str_at("uid").to_owned(),
        groups: owned(spec.at("groups")),
        extra: spec.entries_at("extra").map(|(key, values)| (key.to_owned(), owned(values))).collect(),
    })
}

fn token_status(call: &Call<'_>, spec: &Value) -> Result<Value, Status> {
    let (tokens, token, asked) = (&call.server.tokens, spec.str_at("token"), owned(spec.at("audiences")));
    if token.is_empty() {
        return Err(Status::bad_request("token is required for TokenReview in authentication"));
    }
    let audiences = if asked.is_empty() { tokens.audiences() } else { &asked };
    Ok(match tokens.verify(token, audiences) {
        Ok(verified) => {
            let shared: Vec<_> = verified.claims.audiences.iter().filter(|it| audiences.contains(it)).collect();
            json!({"authenticated": true, "user": describe(&verified.user), "audiences": shared})
        }
        Err(error) => json!({"error": error.to_string()}),
    })
}

fn access_status(call: &Call<'_>, user: &UserInfo, spec: &Value) -> Value {
    let access = match (spec.opt_at("resourceAttributes"), spec.at("nonResourceAttributes")) {
        (Some(asked), _) => Access {
            verb: asked.str_at("verb"),
            group: asked.str_at("group"),
            // Only a wildcard matches no resource, and an empty one would make this a request for a path.
            resource: asked.at("resource").as_str().unwrap_or("*"),
            subresource: asked.str_at("subresource"),
            namespace: asked.str_at("namespace"),
            name: asked.str_at("name"),
            path: "",
        },
        (None, asked) => Access { verb: asked.str_at("verb"), path: asked.str_at("path"), ..Access::default() },
    };
    let (allowed, reason) = call.server.authorizer.explain(user, &access);
    json!({"allowed": allowed, "reason": reason, "evaluationError": ignored_selectors(spec.at("resourceAttributes"))})
}

/// A selector can only narrow a question, so one that cannot be read is left out, and named.
fn ignored_selectors(asked: &Value) -> String {
    let (fields, labels) = (asked.at("fieldSelector"), asked.at("labelSelector"));
    let is_equality = |it: &Value| matches!(it.str_at("operator"), "In" | "NotIn") && it.items_at("values").len() == 1;
    let fields_read = FieldSelector::parse(fields.str_at("rawSelector")).is_ok()
        && fields.items_at("requirements").iter().all(is_equality);
    let labels_read = Selector::parse(labels.str_at("rawSelector")).is_ok()
        && Selector::from_json(&json!({"matchExpressions": labels.items_at("requirements")})).is_ok();
    let ignored =
        [("fieldSelector", fields_read), ("labelSelector", labels_read)].into_iter().filter(|(_, read)| !read);
    let notes = ignored.map(|(name, _)| format!("spec.resourceAttributes.{name} ignored due to parse error"));
    notes.collect::<Vec<_>>().join("; ")
}

fn rules_status(call: &Call<'_>, namespace: &str) -> Result<Value, Status> {
    if namespace.is_empty() {
        return Err(Status::bad_request("no namespace on request"));
    }
    let rbac = call.server.authorizer.rbac();
    let held: Vec<_> = rbac.held(&call.user, namespace).collect();
    let (paths, resources): (Vec<_>, Vec<_>) =
        held.iter().flat_map(|held| held.rules()).partition(|rule| rule.is_for_paths());
    let faults = held.iter().filter_map(|held| held.fault()).collect::<Vec<_>>().join(", ");
    Ok(json!({"resourceRules": resources, "nonResourceRules": paths, "evaluationError": faults}))
}
