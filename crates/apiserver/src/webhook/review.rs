//! The AdmissionReview that a webhook is sent, and what it may answer.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_primitives::{JsonExt, Status};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Phase;
use crate::admission::View;

const KIND: &str = "AdmissionReview";
pub const JSON_PATCH: &str = "JSONPatch";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V1,
    V1Beta1,
}

impl Version {
    pub fn parse(version: &str) -> Option<Self> {
        match version {
            "v1" => Some(Self::V1),
            "v1beta1" => Some(Self::V1Beta1),
            _ => None,
        }
    }

    fn api_version(self) -> &'static str {
        match self {
            Self::V1 => "admission.k8s.io/v1",
            Self::V1Beta1 => "admission.k8s.io/v1beta1",
        }
    }
}

pub fn request(version: Version, uid: &str, view: &View<'_>) -> serde_json::Result<Vec<u8>> {
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Review<'a> {
        kind: &'a str,
        api_version: &'a str,
        request: Request<'a>,
    }
    #[derive(Serialize)]
    #[serde(rename_all = "camelCase")]
    struct Request<'a> {
        uid: &'a str,
        #[serde(flatten)]
        description: &'a Value,
        object: &'a Value,
        old_object: &'a Value,
    }
    let request = Request { uid, description: &view.request, object: &view.object, old_object: &view.old };
    serde_json::to_vec(&Review { kind: KIND, api_version: version.api_version(), request })
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Review {
    api_version: Option<String>,
    kind: Option<String>,
    response: Option<Response>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Response {
    uid: Option<String>,
    allowed: Option<bool>,
    status: Value,
    patch: Value,
    patch_type: Option<String>,
    audit_annotations: Option<BTreeMap<String, String>>,
    warnings: Option<Vec<String>>,
}

/// An answer that keeps to the protocol.
#[derive(Debug)]
pub struct Answer {
    /// The webhook's own status, possibly `null`, if it denies the request.
    pub denial: Option<Value>,
    pub patch: Vec<u8>,
    pub patch_type: String,
    pub annotations: BTreeMap<String, String>,
    pub warnings: Vec<String>,
}

/// Reads an answer. Only one in v1 must echo the type and the uid, and be exact about patches.
pub fn answer(version: Version, phase: Phase, uid: &str, body: &[u8]) -> Result<Answer, String> {
    let review: Review = serde_json::from_slice(body).map_err(|error| format!("json parse error: {error}"))?;
    let response = review.response.ok_or("webhook response was absent")?;
    // Go reads bytes from base64 or from a list of numbers, and webhooks written with serde send the list.
    let patch = match &response.patch {
        Value::Null => Some(Vec::new()),
        Value::String(text) => BASE64_STANDARD.decode(text.replace(['\r', '\n'], "")).ok(),
        other => Vec::deserialize(other).ok(),
    };
    let patch = patch.ok_or("response.patch is not base64")?;
    let patch_type = match version {
        Version::V1Beta1 => JSON_PATCH.to_owned(),
        Version::V1 => {
            let echoed = response.uid.unwrap_or_default();
            if echoed != uid {
                return Err(format!("expected response.uid={uid:?}, got {echoed:?}"));
            }
            let (api_version, kind) = (review.api_version.unwrap_or_default(), review.kind.unwrap_or_default());
            if api_version != version.api_version() || kind != KIND {
                let (expected, got) = (version.api_version(), if api_version.is_empty() { "/" } else { &api_version });
                return Err(format!("expected webhook response of {expected}, Kind={KIND}, got {got}, Kind={kind}"));
            }
            check_patch(phase, !patch.is_empty(), response.patch_type.as_deref())?;
            response.patch_type.unwrap_or_default()
        }
    };
    Ok(Answer {
        denial: (response.allowed != Some(true)).then_some(response.status),
        patch,
        patch_type,
        annotations: response.audit_annotations.unwrap_or_default(),
        warnings: response.warnings.unwrap_or_default(),
    })
}

fn check_patch(phase: Phase, has_patch: bool, patch_type: Option<&str>) -> Result<(), &'static str> {
    match (phase, has_patch, patch_type) {
        (Phase::Validating, true, _) => Err("validating webhook may not return response.patch"),
        (Phase::Validating, _, Some(_)) => Err("validating webhook may not return response.patchType"),
        (_, true, None) => Err("webhook returned response.patch but not response.patchType"),
        (_, false, Some(_)) => Err("webhook returned response.patchType but not response.patch"),
        (_, _, Some("")) => Err("webhook returned invalid response.patchType of \"\""),
        _ => Ok(()),
    }
}

/// What the client is told when the webhook `name` denies with `status`. It is always a failure.
pub fn denial(name: &str, status: &Value) -> Status {
    let code = u16::try_from(status.int_at("code")).ok().filter(|code| (400..1000).contains(code)).unwrap_or(400);
    let message = match [status.str_at("message"), status.str_at("reason")].into_iter().find(|it| !it.is_empty()) {
        Some(why) => format!("admission webhook {name:?} denied the request: {why}"),
        None => format!("admission webhook {name:?} denied the request without explanation"),
    };
    let details = Deserialize::deserialize(status.at("details")).unwrap_or_default();
    Status { code, reason: status.str_at("reason").to_owned().into(), message, details, ..Status::default() }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Phase::{Mutating, Validating};
    use super::Version::{V1, V1Beta1};
    use super::*;

    #[test]
    fn an_answer_must_keep_to_its_version() {
        #[rustfmt::skip]
        let cases = [
            (V1,      Mutating,   json!({"uid": "u", "patch": "W10=", "patchType": "JSONPatch"}),   ""),
            (V1,      Mutating,   json!({"uid": "u", "patch": [91, 93], "patchType": "JSONPatch"}), ""),
            (V1,      Mutating,   json!({"uid": "u", "status": null, "warnings": null}), ""),
            (V1Beta1, Mutating,   json!({"patch": "W10="}),                      ""),
            (V1Beta1, Mutating,   json!(null),                                   "response was absent"),
            (V1,      Mutating,   json!({"uid": "v"}),                           r#"expected response.uid="u", got "v""#),
            (V1,      Mutating,   json!({"uid": "u", "allowed": "yes"}),         "json parse error"),
            (V1,      Mutating,   json!({"uid": "u", "patch": "[]"}),            "not base64"),
            (V1,      Mutating,   json!({"uid": "u", "patch": "W10="}),          "but not response.patchType"),
            (V1,      Mutating,   json!({"uid": "u", "patchType": "JSONPatch"}), "but not response.patch"),
            (V1,      Validating, json!({"uid": "u", "patch": "W10="}),          "may not return response.patch"),
        ];
        for (version, phase, response, complaint) in cases {
            let body = json!({"apiVersion": version.api_version(), "kind": KIND, "response": response}).to_string();
            let fault = answer(version, phase, "u", body.as_bytes()).err().unwrap_or_default();
            assert!(fault.contains(complaint) && fault.is_empty() == complaint.is_empty(), "{body}: {fault}");
        }
        let untyped = answer(V1, Mutating, "u", br#"{"response": {"uid": "u"}}"#).unwrap_err();
        assert!(untyped.ends_with("got /, Kind="), "{untyped}");
    }

    #[test]
    fn a_denial_is_always_a_failure() {
        #[rustfmt::skip]
        let cases = [
            (json!(null),                             400, " without explanation"),
            (json!({"code": 200, "reason": "Taken"}), 400, ": Taken"),
            (json!({"code": 70000, "message": "no"}), 400, ": no"),
            (json!({"code": 422, "message": "no"}),   422, ": no"),
        ];
        for (status, code, ending) in cases {
            let denial = denial("a", &status);
            assert_eq!(
                (denial.code, denial.message),
                (code, format!("admission webhook \"a\" denied the request{ending}"))
            );
        }
    }
}
