//! A write as webhooks and policies see it.

use std::borrow::Cow;
use std::fmt::Display;
use std::sync::Arc;

use keelson_admission::{Operation, Origin, Request, Types};
use keelson_auth::UserInfo;
use keelson_expressions::library::Answers;
use keelson_primitives::{JsonExt, Status};
use keelson_schema::normalize;
use serde_json::{Value, json};

use super::Restore;
use crate::call::Call;
use crate::registry::Served;

const CONFIGURATIONS: [&str; 6] = [
    "mutatingwebhookconfigurations",
    "validatingwebhookconfigurations",
    "mutatingadmissionpolicies",
    "mutatingadmissionpolicybindings",
    "validatingadmissionpolicies",
    "validatingadmissionpolicybindings",
];

/// One of the versions in which a request's resource is served.
#[derive(Clone)]
pub struct Version {
    pub served: Arc<Served>,
}

impl Version {
    /// What `call` would be about, had it used this version.
    pub fn types<'a>(&'a self, call: &'a Call<'_>) -> Types<'a> {
        let (resource, own) = (&self.served.resource, call.types());
        let (api_version, kind) = match own.api_version == call.served.api_version {
            true if own.kind == call.served.resource.kind => (self.served.api_version.as_str(), &*resource.kind),
            // A Scale, say, is the same in every version.
            _ => (own.api_version, own.kind),
        };
        Types { group: &resource.group, version: &resource.version, resource: own.resource, api_version, kind }
    }

    fn needs_conversion(&self, call: &Call<'_>) -> bool {
        self.types(call).api_version != call.types().api_version
    }
}

/// A request in the version that a rule matched.
pub struct View<'a> {
    /// `null` for a delete.
    pub object: Cow<'a, Value>,
    /// `null` for a create or a connect.
    pub old: Cow<'a, Value>,
    /// The AdmissionRequest, without its uid and its objects.
    pub request: Value,
    pub version: Version,
}

/// Everything about a request under admission but its object.
pub struct Attributes<'a> {
    pub call: &'a Call<'a>,
    pub request: &'a Request<'a>,
    pub(super) restore: Restore<'a>,
    /// The DeleteOptions of a delete, as they were sent.
    sent_options: &'a Value,
    pub(super) answers: Arc<Answers>,
    /// What refusals call an object that has no name yet.
    name_prefix: String,
}

impl<'a> Attributes<'a> {
    pub(super) fn new(call: &'a Call<'a>, request: &'a Request<'a>, restore: Restore<'a>, options: &'a Value) -> Self {
        Self { call, request, restore, sent_options: options, answers: Arc::default(), name_prefix: String::new() }
    }

    pub(super) fn about(self, object: &Value) -> Self {
        Self { name_prefix: object.str_at("metadata.generateName").to_owned(), ..self }
    }

    /// Whether the object configures admission. What is stored may not judge these, or a fault could not be mended.
    pub fn is_configuration(&self) -> bool {
        self.call.target.group == "admissionregistration.k8s.io" && CONFIGURATIONS.contains(&self.call.target.resource)
    }

    /// Whether the object is a question about identity or access.
    pub fn is_review(&self) -> bool {
        crate::access::reviews::is_review(&self.call.served.resource)
    }

    pub(super) fn is_namespace(&self) -> bool {
        self.request.resource == "namespaces"
    }

    /// The name in the URL, which the body of a TokenRequest, say, need not repeat. Else that of the object.
    pub fn name(&self) -> &'a str {
        if self.call.target.name.is_empty() { self.request.name } else { self.call.target.name }
    }

    /// A Namespace counts as lying inside itself.
    pub fn namespace(&self) -> &'a str {
        if self.is_namespace() { self.name() } else { self.request.namespace }
    }

    /// The Namespace that the object is in, or `null`.
    pub fn namespace_object(&self) -> Value {
        self.request.cluster.get("namespaces", "", self.request.namespace).unwrap_or_default()
    }

    pub fn operation(&self) -> &'static str {
        match self.request.operation {
            Operation::Create => "CREATE",
            Operation::Update => "UPDATE",
            Operation::Delete => "DELETE",
            Operation::Connect => "CONNECT",
        }
    }

    pub fn forbidden(&self, why: impl Display) -> Status {
        let name = [self.name(), &self.name_prefix].into_iter().find(|name| !name.is_empty());
        Status::forbidden(self.request.resource, name.unwrap_or("Unknown"), why)
    }

    /// The request with `object`, both converted to `version`.
    pub async fn view<'v>(&'v self, version: &Version, object: &'v Value) -> Result<View<'v>, Status> {
        let old = self.request.old.unwrap_or(&Value::Null);
        let (object, old) = (self.convert(version, object).await?, self.convert(version, old).await?);
        Ok(View { object, old, request: self.describe(version), version: version.clone() })
    }

    async fn convert<'v>(&self, version: &Version, object: &'v Value) -> Result<Cow<'v, Value>, Status> {
        if object.is_null() || !version.needs_conversion(self.call) {
            return Ok(Cow::Borrowed(object));
        }
        self.call.served.convert(object.clone(), &version.served).await.map(Cow::Owned)
    }

    /// Takes an object that was edited in `version` back to the request's, in normal form and with its defaults.
    pub async fn adopt(&self, version: &Version, mut edited: Value) -> Result<Value, Status> {
        let Types { api_version, kind, .. } = version.types(self.call);
        if !edited.is_object() {
            return Err(Status::internal(format!("the mutated {kind} is not an object")));
        }
        for (key, expected) in [("apiVersion", api_version), ("kind", kind)] {
            match edited.at(key) {
                given if given == expected => {}
                given if given.is_null() || given == "" => edited.set_at(key, expected),
                given => {
                    return Err(Status::internal(format!("a mutation changed {key} from {expected:?} to {given}")));
                }
            }
        }
        if version.needs_conversion(self.call) {
            if version.served.custom.is_none() {
                normalize(version.served.ty()?, &mut edited).map_err(Status::internal)?;
                version.served.resource.default(&mut edited);
            }
            edited = version.served.convert(edited, self.call.served).await?;
        }
        (self.restore)(&mut edited)?;
        Ok(edited)
    }

    fn describe(&self, version: &Version) -> Value {
        let (request, matched, own) = (self.request, version.types(self.call), self.call.types());
        let mut options = self.call.options(request.operation, request.dry_run);
        for (key, value) in self.sent_options.as_object().into_iter().flatten() {
            if !options.has(key) {
                options[key] = value.clone();
            }
        }
        let mut description = json!({
            "kind": kind_of(matched), "resource": resource_of(matched),
            "requestKind": kind_of(own), "requestResource": resource_of(own),
            "operation": self.operation(), "userInfo": user_info(request.user),
            "dryRun": request.dry_run, "options": options,
        });
        let optional = [
            ("subResource", request.subresource),
            ("requestSubResource", request.subresource),
            ("name", self.name()),
            ("namespace", self.namespace()),
        ];
        for (key, value) in optional.into_iter().filter(|(_, value)| !value.is_empty()) {
            description.set_at(key, value);
        }
        description
    }
}

fn kind_of(types: Types<'_>) -> Value {
    let (group, version) = types.api_version.split_once('/').unwrap_or(("", types.api_version));
    json!({"group": group, "version": version, "kind": types.kind})
}

fn resource_of(types: Types<'_>) -> Value {
    json!({"group": types.group, "version": types.version, "resource": types.resource})
}

fn user_info(user: &UserInfo) -> Value {
    let mut info = json!({"username": user.name});
    if !user.uid.is_empty() {
        info.set_at("uid", user.uid.as_str());
    }
    if !user.groups.is_empty() {
        info.set_at("groups", json!(user.groups));
    }
    if !user.extra.is_empty() {
        info.set_at("extra", json!(user.extra));
    }
    info
}
