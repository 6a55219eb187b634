//! The tokens in Secrets of the type `kubernetes.io/service-account-token`. They have no expiry and no audience.

use serde::{Deserialize, Serialize};

use super::{Claims, Holder, ObjectRef};
use crate::user::SERVICE_ACCOUNT_PREFIX;

pub(super) const ISSUER: &str = "kubernetes/serviceaccount";
/// The label with the day on which a Secret's token was last accepted.
pub const LAST_USED: &str = "kubernetes.io/legacy-token-last-used";
/// The label with the day on which the cleaner suspended a Secret's token.
pub const INVALID_SINCE: &str = "kubernetes.io/legacy-token-invalid-since";
/// The ConfigMap in `kube-system` whose `since` is the first day on which use was recorded.
pub const TRACKING: &str = "kube-apiserver-legacy-service-account-token-tracking";

/// The payload of such a token.
#[derive(Debug, Deserialize, Serialize)]
pub struct LegacyClaims {
    iss: String,
    #[serde(rename = "kubernetes.io/serviceaccount/namespace")]
    namespace: String,
    #[serde(rename = "kubernetes.io/serviceaccount/secret.name")]
    secret: String,
    #[serde(rename = "kubernetes.io/serviceaccount/service-account.name")]
    account: String,
    #[serde(rename = "kubernetes.io/serviceaccount/service-account.uid")]
    uid: String,
    sub: String,
}

impl LegacyClaims {
    /// The claims of the token in `secret`.
    pub fn new(namespace: &str, account: ObjectRef, secret: &str) -> Self {
        Self {
            iss: ISSUER.to_owned(),
            sub: format!("{SERVICE_ACCOUNT_PREFIX}{namespace}:{}", account.name),
            namespace: namespace.to_owned(),
            secret: secret.to_owned(),
            account: account.name,
            uid: account.uid,
        }
    }

    /// The same statement in the form of a bound token. `None` if it contradicts itself.
    pub(super) fn into_claims(self) -> Option<Claims> {
        let holder = Holder {
            namespace: self.namespace,
            account: ObjectRef { name: self.account, uid: self.uid },
            secret: Some(ObjectRef { name: self.secret, uid: String::new() }),
            ..Holder::default()
        };
        Some(Claims::new(ISSUER, String::new(), holder, Vec::new(), 0..i64::MAX)).filter(|it| it.subject == self.sub)
    }
}
