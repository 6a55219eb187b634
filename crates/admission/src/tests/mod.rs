//! The default chain, run against a cluster that is a list of objects.

mod objects;
mod pods;
mod quota;

use std::fmt::Display;

use async_trait::async_trait;
use keelson_auth::{Access, UserInfo};
use keelson_primitives::{JsonExt, Status};
use serde_json::{Value, json};

use crate::{Chain, Lookup, Operation, Origin, Request, Types};

/// Objects with their resource, all in one namespace.
struct Cluster(Vec<(&'static str, Value)>);

impl Lookup for Cluster {
    fn get(&self, resource: &str, namespace: &str, name: &str) -> Option<Value> {
        self.list(resource, namespace).into_iter().find(|object| object.name() == name)
    }

    fn list(&self, resource: &str, _: &str) -> Vec<Value> {
        self.0.iter().filter(|(of, _)| *of == resource).map(|(_, object)| object.clone()).collect()
    }

    fn label(&self, resource: &str, name: &str, key: &str) -> Option<String> {
        self.get(resource, "", name)?.label(key).map(str::to_owned)
    }

    fn revision(&self, _: &str) -> u64 {
        self.0.len() as u64
    }
}

/// A caller who may do nothing more, and ignores what it is told.
pub struct Unprivileged;

#[async_trait]
impl Origin for Unprivileged {
    fn types(&self) -> Types<'_> {
        Types::default()
    }

    fn options(&self, _: Operation, _: bool) -> Value {
        Value::Null
    }

    fn warn(&self, _: String) {}

    fn annotate(&self, _: &str, _: &dyn Display) {}

    async fn authorize(&self, access: &Access<'_>) -> Result<(), Status> {
        Err(Status::forbidden(access.resource, access.name, "not allowed"))
    }
}

impl Cluster {
    fn with(objects: impl IntoIterator<Item = (&'static str, Value)>) -> Self {
        let furniture = [("namespaces", named("ns", json!({}))), ("serviceaccounts", named("default", json!({})))];
        Self(objects.into_iter().chain(furniture).collect())
    }

    /// `target` is a resource, with any subresource after a slash.
    fn request<'a>(&'a self, user: &'a UserInfo, target: &'a str, old: Option<&'a Value>) -> Request<'a> {
        let (resource, subresource) = target.split_once('/').unwrap_or((target, ""));
        let operation = if old.is_some() { Operation::Update } else { Operation::Create };
        Request {
            operation,
            resource,
            subresource,
            namespace: "ns",
            name: "x",
            user,
            dry_run: false,
            old,
            cluster: self,
            origin: &Unprivileged,
        }
    }

    /// The admitted object, or the reason for its refusal.
    async fn admit(&self, target: &str, mut object: Value, old: Option<&Value>) -> Result<Value, String> {
        let (chain, user) = (Chain::default(), UserInfo::named("someone"));
        let request = self.request(&user, target, old);
        chain.mutate(&request, &mut object).await.map_err(reason)?;
        chain.validate(&request, &object).await.map_err(reason)?;
        Ok(object)
    }

    /// What a new object has at `path` once it is admitted.
    async fn admitted(&self, target: &str, object: Value, path: &str) -> Result<Value, String> {
        self.admit(target, object, None).await.map(|object| object.at(path).clone())
    }
}

fn reason(refusal: Status) -> String {
    assert!(refusal.is_forbidden(), "{refusal}");
    refusal.message.split_once(" is forbidden: ").unwrap().1.to_owned()
}

fn named(name: &str, mut object: Value) -> Value {
    object.set_at("metadata.name", name);
    object
}

fn pod(mut spec: Value) -> Value {
    if !spec.has("containers") {
        spec.set_at("containers", json!([{"name": "c"}]));
    }
    named("x", json!({"spec": spec}))
}

fn sized(resources: Value) -> Value {
    pod(json!({"containers": [{"name": "c", "resources": resources}]}))
}

fn claim(size: &str) -> Value {
    named("x", json!({"spec": {"resources": {"requests": {"storage": size}}}}))
}

fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    object.set_at(path, value);
    object
}
