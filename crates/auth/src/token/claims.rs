//! What a token states, under the names that upstream and its relying parties use.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::user::{SERVICE_ACCOUNT_PREFIX, service_account_groups};
use crate::{Identity, UserInfo};

/// The payload of a token. Times are Unix seconds.
#[derive(Debug, Deserialize, Serialize)]
pub struct Claims {
    /// Who may accept the token.
    #[serde(rename = "aud")]
    pub audiences: Vec<String>,
    #[serde(rename = "exp")]
    pub(super) expires: i64,
    #[serde(rename = "iat")]
    pub(super) issued: i64,
    #[serde(rename = "iss")]
    pub(super) issuer: String,
    #[serde(rename = "jti", default)]
    pub(super) id: String,
    /// The objects that the token depends on.
    #[serde(rename = "kubernetes.io")]
    pub holder: Holder,
    #[serde(rename = "nbf")]
    pub(super) not_before: i64,
    #[serde(rename = "sub")]
    pub(super) subject: String,
}

/// The account that a token stands for, and the object that it is bound to.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Holder {
    /// The namespace of the account, the pod and the Secret.
    pub namespace: String,
    /// The bound node; or, beside a pod, where that pod runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<ObjectRef>,
    /// The bound pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod: Option<ObjectRef>,
    /// The bound Secret.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<ObjectRef>,
    /// The service account.
    #[serde(rename = "serviceaccount")]
    pub account: ObjectRef,
    /// When the token should have been replaced, if it lasts longer than was asked.
    #[serde(rename = "warnafter", skip_serializing_if = "Option::is_none")]
    pub stale_after: Option<i64>,
}

/// One incarnation of an object.
#[derive(Debug, Default, Deserialize, Serialize)]
pub struct ObjectRef {
    /// Its name.
    pub name: String,
    /// Empty for a pod's node that is not registered.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub uid: String,
}

impl Holder {
    fn user_name(&self) -> String {
        format!("{SERVICE_ACCOUNT_PREFIX}{}:{}", self.namespace, self.account.name)
    }
}

impl Claims {
    /// The claims of a new token with a unique `id`.
    pub fn new(issuer: &str, id: String, holder: Holder, audiences: Vec<String>, valid: Range<i64>) -> Self {
        let (issuer, subject) = (issuer.to_owned(), holder.user_name());
        Self {
            audiences,
            expires: valid.end,
            issued: valid.start,
            issuer,
            id,
            holder,
            not_before: valid.start,
            subject,
        }
    }

    pub(super) fn user(&self) -> UserInfo {
        let Holder { namespace, account, pod, node, .. } = &self.holder;
        let mut extra = BTreeMap::new();
        let mut note = |key: &str, value: &str| {
            if !value.is_empty() {
                extra.insert(format!("authentication.kubernetes.io/{key}"), vec![value.to_owned()]);
            }
        };
        if !self.id.is_empty() {
            note("credential-id", &format!("JTI={}", self.id));
        }
        for (kind, object) in [("pod", pod), ("node", node)] {
            if let Some(ObjectRef { name, uid }) = object {
                note(&format!("{kind}-name"), name);
                note(&format!("{kind}-uid"), uid);
            }
        }
        let (name, groups) = (self.holder.user_name(), service_account_groups(namespace));
        UserInfo::authenticated(Identity { name, uid: account.uid.clone(), groups, extra })
    }
}
