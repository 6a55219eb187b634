//! The error that the API returns, and that its clients receive.

use std::borrow::Cow;
use std::fmt::{self, Display};

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::FieldErrors;

/// A `metav1.Status`: a failure, or the answer to a call that has no object to return.
///
/// Constructors name a resource as messages do, with its group after a dot: `pods`, `deployments.apps`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The HTTP status code.
    pub code: u16,
    /// The word that programs match on, such as `NotFound`; may be empty.
    pub reason: Cow<'static, str>,
    /// What people read.
    pub message: String,
    /// The object concerned, and the causes.
    pub details: Option<Box<StatusDetails>>,
    /// With an expired page of a list, a token that continues it inconsistently.
    #[serde(skip)]
    pub continue_token: Option<Box<str>>,
}

/// What a [`Status`] is about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct StatusDetails {
    /// The object's name.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The object's API group.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub group: String,
    /// The object's resource, or its kind when it is invalid.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub kind: String,
    /// The object's uid.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    /// The separate faults.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub causes: Vec<StatusCause>,
    /// How long to wait before trying again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after_seconds: Option<u32>,
}

/// One fault among those that a [`Status`] reports.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StatusCause {
    /// The type of cause, such as `FieldValueRequired`.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    /// What people read.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// The path of the field at fault.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub field: String,
}

impl Status {
    /// A status with no details.
    pub fn new(code: u16, reason: &'static str, message: impl Into<String>) -> Self {
        Self { code, reason: reason.into(), message: message.into(), ..Self::default() }
    }

    /// A status with the reason that goes with an HTTP code.
    pub fn from_code(code: u16, message: impl Into<String>) -> Self {
        let reason = match code {
            400 => "BadRequest",
            401 => "Unauthorized",
            403 => "Forbidden",
            404 => "NotFound",
            405 => "MethodNotAllowed",
            406 => "NotAcceptable",
            409 => "Conflict",
            410 => "Gone",
            413 => "RequestEntityTooLarge",
            415 => "UnsupportedMediaType",
            422 => "Invalid",
            429 => "TooManyRequests",
            503 => "ServiceUnavailable",
            504 => "Timeout",
            500.. => "InternalError",
            _ => "",
        };
        Self::new(code, reason, message)
    }

    /// Success. A `code` of 0 is left out of the JSON, as in the answer to a delete.
    pub fn success(code: u16) -> Self {
        Self::new(code, "", "")
    }

    /// 400: the request makes no sense.
    pub fn bad_request(message: impl Into<String>) -> Self {
        Self::from_code(400, message)
    }

    /// 401: the caller is unknown.
    pub fn unauthorized() -> Self {
        Self::from_code(401, "Unauthorized")
    }

    /// 403: the caller may not do this. `resource` and `name` may be empty.
    pub fn forbidden(resource: &str, name: &str, why: impl Display) -> Self {
        let message = match (resource, name) {
            ("", _) => format!("forbidden: {why}"),
            (_, "") => format!("{resource} is forbidden: {why}"),
            _ => format!("{resource} {name:?} is forbidden: {why}"),
        };
        Self::from_code(403, message).about(resource, name)
    }

    /// 404: there is no such object.
    pub fn not_found(resource: &str, name: &str) -> Self {
        Self::from_code(404, format!("{resource} {name:?} not found")).about(resource, name)
    }

    /// 404: nothing is served at this path.
    pub fn no_such_path() -> Self {
        Self::from_code(404, "the server could not find the requested resource").about("", "")
    }

    /// 405: the resource has no such verb.
    pub fn method_not_supported(resource: &str, verb: &str) -> Self {
        Self::from_code(405, format!("{verb} is not supported on resources of kind {resource:?}")).about(resource, "")
    }

    /// 409: the name is taken.
    pub fn already_exists(resource: &str, name: &str) -> Self {
        Self::new(409, "AlreadyExists", format!("{resource} {name:?} already exists")).about(resource, name)
    }

    /// 409: the object is not in the state that the request assumes.
    pub fn conflict(resource: &str, name: &str, why: impl Display) -> Self {
        Self::from_code(409, format!("Operation cannot be fulfilled on {resource} {name:?}: {why}"))
            .about(resource, name)
    }

    /// 409: the request carries a stale resource version.
    pub fn modified(resource: &str, name: &str) -> Self {
        let why = "the object has been modified; please apply your changes to the latest version and try again";
        Self::conflict(resource, name, why)
    }

    /// 410: the resource version is older than the history that is kept.
    pub fn expired(message: impl Into<String>) -> Self {
        Self::new(410, "Expired", message)
    }

    /// 413: the body or the object is too large.
    pub fn too_large(message: impl Display) -> Self {
        Self::from_code(413, format!("Request entity too large: {message}"))
    }

    /// 422: the object breaks rules. `kind` carries its group, as in `Deployment.apps`.
    pub fn invalid(kind: &str, name: &str, errors: FieldErrors) -> Self {
        let mut status = Self::from_code(422, format!("{kind} {name:?} is invalid: {errors}")).about(kind, name);
        for error in errors {
            status = status.with_cause(error.kind.cause_type(), error.body(), error.path.to_string());
        }
        status
    }

    /// 429: the caller should slow down.
    pub fn too_many_requests(message: impl Into<String>, retry_after_seconds: u32) -> Self {
        Self::from_code(429, message).with_retry_after(retry_after_seconds)
    }

    /// 500: the fault is the server's.
    pub fn internal(cause: impl Display) -> Self {
        Self::from_code(500, format!("Internal error occurred: {cause}")).with_cause("", cause.to_string(), "")
    }

    /// 503: the server cannot do this now.
    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::from_code(503, message)
    }

    /// 504: the request did not finish in time.
    pub fn timeout(message: impl Display) -> Self {
        Self::from_code(504, format!("Timeout: {message}"))
    }

    /// Names the object concerned.
    pub fn about(mut self, resource: &str, name: &str) -> Self {
        let (kind, group) = resource.split_once('.').unwrap_or((resource, ""));
        let details = self.details_mut();
        (details.name, details.group, details.kind) = (name.into(), group.into(), kind.into());
        self
    }

    /// Adds a cause.
    pub fn with_cause(mut self, reason: &str, message: impl Into<String>, field: impl Into<String>) -> Self {
        let cause = StatusCause { reason: reason.into(), message: message.into(), field: field.into() };
        self.details_mut().causes.push(cause);
        self
    }

    /// Says when to try again.
    pub fn with_retry_after(mut self, seconds: u32) -> Self {
        self.details_mut().retry_after_seconds = Some(seconds).filter(|&seconds| seconds > 0);
        self
    }

    /// The details, made if absent.
    pub fn details_mut(&mut self) -> &mut StatusDetails {
        self.details.get_or_insert_default()
    }

    /// Whether one of the causes has this type, such as `NamespaceTerminating`.
    pub fn has_cause(&self, reason: &str) -> bool {
        self.details.iter().flat_map(|details| &details.causes).any(|cause| cause.reason == reason)
    }

    /// Whether the object or path does not exist.
    pub fn is_not_found(&self) -> bool {
        self.code == 404
    }

    /// Whether a create found the name taken.
    pub fn is_already_exists(&self) -> bool {
        self.reason == "AlreadyExists"
    }

    /// Whether a write lost to another, or failed a precondition.
    pub fn is_conflict(&self) -> bool {
        self.code == 409 && !self.is_already_exists()
    }

    /// Whether the caller may not do this.
    pub fn is_forbidden(&self) -> bool {
        self.code == 403
    }

    /// Whether the object was refused as invalid.
    pub fn is_invalid(&self) -> bool {
        self.code == 422
    }

    /// Whether the resource version is too old, so that the caller must list again.
    pub fn is_expired(&self) -> bool {
        self.code == 410
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct ListMeta<'a> {
            #[serde(rename = "continue", skip_serializing_if = "Option::is_none")]
            token: Option<&'a str>,
        }
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("kind", "Status")?;
        map.serialize_entry("apiVersion", "v1")?;
        map.serialize_entry("metadata", &ListMeta { token: self.continue_token.as_deref() })?;
        map.serialize_entry("status", if self.code < 400 { "Success" } else { "Failure" })?;
        if !self.message.is_empty() {
            map.serialize_entry("message", &self.message)?;
        }
        if !self.reason.is_empty() {
            map.serialize_entry("reason", &self.reason)?;
        }
        if let Some(details) = &self.details {
            map.serialize_entry("details", details)?;
        }
        if self.code != 0 {
            map.serialize_entry("code", &self.code)?;
        }
        map.end()
    }
}

impl Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.message.is_empty() { write!(f, "status {}", self.code) } else { f.write_str(&self.message) }
    }
}

impl std::error::Error for Status {}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_invalid_object_lists_its_causes() {
        let mut errors = FieldErrors::new();
        errors.required("spec.selector", "");
        errors.invalid("spec.replicas", -1, "must be greater than or equal to 0");
        let status = Status::invalid("Deployment.apps", "web", errors);
        let replicas = "Invalid value: -1: must be greater than or equal to 0";
        let expected = json!({
            "kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure", "reason": "Invalid", "code": 422,
            "message": format!("Deployment.apps \"web\" is invalid: [spec.selector: Required value, spec.replicas: {replicas}]"),
            "details": {"name": "web", "group": "apps", "kind": "Deployment", "causes": [
                {"reason": "FieldValueRequired", "message": "Required value", "field": "spec.selector"},
                {"reason": "FieldValueInvalid", "message": replicas, "field": "spec.replicas"},
            ]},
        });
        assert_eq!(serde_json::to_value(&status).unwrap(), expected);
        assert_eq!(serde_json::from_value::<Status>(expected).unwrap(), status);
    }
}
