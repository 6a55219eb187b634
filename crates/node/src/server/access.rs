//! Who is calling the node's port, and whether they may. The API server decides, and its answers are kept briefly.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, SystemTime};

use http::header::AUTHORIZATION;
use http::{HeaderMap, Method, StatusCode};
use keelson_client::{Client, Resource};
use keelson_pki::Subject;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::messages::{Failure, segments};

/// How long a withdrawn token or right goes on working.
pub const CACHE_LIFETIME: Duration = Duration::from_secs(10);
const MAX_CACHED: usize = 1024;
const MAX_TOKEN_BYTES: usize = 16 << 10;
const TOKEN_REVIEWS: Resource = Resource::cluster("authentication.k8s.io/v1", "tokenreviews", "TokenReview");
const ACCESS_REVIEWS: Resource =
    Resource::cluster("authorization.k8s.io/v1", "subjectaccessreviews", "SubjectAccessReview");

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: String,
    groups: Vec<String>,
    extra: BTreeMap<String, Vec<String>>,
}

pub struct Guard {
    client: Client,
    node: String,
    /// The status of each review, by its spec.
    reviews: Mutex<HashMap<String, (Instant, Value)>>,
}

impl Guard {
    pub fn new(client: Client, node: String) -> Self {
        Self { client, node, reviews: Mutex::default() }
    }

    /// Lets a request through, or not. `certificate` is the connection's, if it has one that verified.
    pub async fn check(
        &self,
        certificate: Option<&Subject>,
        method: &Method,
        path: &str,
        headers: &HeaderMap,
    ) -> Result<(), Failure> {
        let user = self.authenticate(certificate, headers).await;
        let user = user.ok_or_else(|| Failure(StatusCode::UNAUTHORIZED, "Unauthorized".to_owned()))?;
        let (verb, subresources) = rights(method, path);
        let asked =
            format!("user={}, verb={verb}, resource=nodes, subresource(s)=[{}]", user.username, subresources.join(" "));
        for subresource in subresources {
            let what = json!({"verb": verb, "version": "v1", "resource": "nodes", "subresource": subresource, "name": self.node});
            let spec = json!({
                "user": user.username, "uid": user.uid, "groups": user.groups, "extra": user.extra, "resourceAttributes": what,
            });
            let status = self.review(&ACCESS_REVIEWS, spec).await;
            if status.ok_or_else(|| Failure::internal(format!("Authorization error ({asked})")))?["allowed"] == true {
                return Ok(());
            }
        }
        Err(Failure(StatusCode::FORBIDDEN, format!("Forbidden ({asked})")))
    }

    async fn authenticate(&self, certificate: Option<&Subject>, headers: &HeaderMap) -> Option<User> {
        if let Some(subject) = certificate.filter(|it| !it.common_name.is_empty() && SystemTime::now() < it.not_after) {
            let groups = subject.organizations.iter().cloned().chain(["system:authenticated".to_owned()]).collect();
            return Some(User { username: subject.common_name.clone(), groups, ..User::default() });
        }
        let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.trim().split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("bearer") || token.len() > MAX_TOKEN_BYTES {
            return None;
        }
        let status = self.review(&TOKEN_REVIEWS, json!({"token": token})).await?;
        User::deserialize(&status["user"])
            .ok()
            .filter(|user| status["authenticated"] == true && !user.username.is_empty())
    }

    /// The status of a review, or `None` if the API server gave none.
    async fn review(&self, kind: &Resource, spec: Value) -> Option<Value> {
        let (key, now) = (spec.to_string(), Instant::now());
        if let Some((_, status)) = self.reviews.lock().get(&key).filter(|(expiry, _)| now < *expiry) {
            return Some(status.clone());
        }
        let review = json!({"apiVersion": kind.api_version, "kind": kind.kind, "spec": spec});
        let answer = self.client.api(kind, "").create(&review).await.and_then(|reply| reply.json::<Value>());
        let answer = answer.inspect_err(|error| tracing::warn!("the node cannot make a {}: {error}", kind.kind));
        let status = answer.ok()?.get("status")?.clone();
        let mut reviews = self.reviews.lock();
        reviews.retain(|_, (expiry, _)| now < *expiry);
        if reviews.len() < MAX_CACHED {
            reviews.insert(key, (now + CACHE_LIFETIME, status.clone()));
        }
        Some(status)
    }
}

/// The verb that a request needs, on any one of these subresources of the Node.
fn rights(method: &Method, path: &str) -> (&'static str, &'static [&'static str]) {
    let first = segments(path).first().copied().unwrap_or_default();
    let verb = match *method {
        // A WebSocket starts with a GET, but the right to read must not be enough to run a command.
        _ if matches!(first, "exec" | "attach" | "portForward" | "run") => "create",
        Method::GET | Method::HEAD => "get",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "create",
    };
    let subresources: &[&str] = match first {
        "stats" => &["stats"],
        "metrics" => &["metrics"],
        "logs" => &["log"],
        "pods" | "runningpods" => &["pods", "proxy"],
        "healthz" => &["healthz", "proxy"],
        "configz" => &["configz", "proxy"],
        _ => &["proxy"],
    };
    (verb, subresources)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_route_needs_its_own_right() {
        #[rustfmt::skip]
        let cases = [
            (Method::GET,  "/metrics/cadvisor",    "get",    "metrics"),
            (Method::POST, "/stats/summary",       "create", "stats"),
            (Method::GET,  "/logs/",               "get",    "log"),
            (Method::GET,  "/runningpods/",        "get",    "pods proxy"),
            (Method::GET,  "/healthz",             "get",    "healthz proxy"),
            (Method::GET,  "/configz",             "get",    "configz proxy"),
            (Method::GET,  "/containerLogs/a/b/c", "get",    "proxy"),
            (Method::GET,  "/metricsx",            "get",    "proxy"),
            (Method::GET,  "/",                    "get",    "proxy"),
            (Method::GET,  "/exec/a/b/c",          "create", "proxy"),
            (Method::GET,  "/attach/a/b/c",        "create", "proxy"),
            (Method::GET,  "/portForward/a/b",     "create", "proxy"),
        ];
        for (method, path, verb, subresources) in cases {
            let (needed, on) = rights(&method, path);
            assert_eq!((needed, &*on.join(" ")), (verb, subresources), "{method} {path}");
        }
    }
}
