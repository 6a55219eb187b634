//! The parts of an `Event` of `audit.k8s.io/v1`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use http::header::USER_AGENT;
use http::{HeaderMap, HeaderValue, Method, Request};
use keelson_auth::UserInfo;
use keelson_primitives::{FieldSelector, JsonExt};
use percent_encoding::percent_decode_str;
use serde::Serialize;
use serde_json::Value;

use super::policy::{Level, Stage};
use super::redact;
use crate::wire::media;
use crate::wire::query::Query;
use crate::wire::target::{Target, Verb};

const MAX_USER_AGENT_BYTES: usize = 1024;

/// What a request's method and URL ask for.
pub struct Asked {
    pub verb: String,
    pub path: String,
    /// `None` for a path that is no resource.
    pub object: Option<ObjectRef>,
}

impl Asked {
    pub fn of<B>(request: &Request<B>) -> Self {
        let path = percent_decode_str(request.uri().path()).decode_utf8_lossy().into_owned();
        let Some(target) = Target::parse(&path) else {
            return Self { verb: request.method().as_str().to_ascii_lowercase(), path, object: None };
        };
        let query = Query::parse(request.uri().query().unwrap_or_default());
        let method = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
        let verb = target.verb(method, query.flag("watch"));
        let selector = (matches!(verb, Some(Verb::List | Verb::Watch)) && target.name.is_empty())
            .then(|| FieldSelector::parse(query.text("fieldSelector")).ok())
            .flatten();
        let object = ObjectRef {
            resource: target.resource.to_owned(),
            namespace: target.access("").namespace.to_owned(),
            name: selector.as_ref().and_then(|it| it.exact("metadata.name")).unwrap_or(target.name).to_owned(),
            api_group: target.group.to_owned(),
            api_version: target.version.to_owned(),
            subresource: target.subresource.to_owned(),
            ..ObjectRef::default()
        };
        Self { verb: verb.map_or("", Verb::as_str).to_owned(), object: Some(object), path }
    }

    pub fn is_long_running(&self) -> bool {
        let is_stream =
            |it: &ObjectRef| matches!(&*it.subresource, "attach" | "exec" | "log" | "portforward" | "proxy");
        self.verb == "watch" || self.object.as_ref().is_some_and(is_stream)
    }
}

#[derive(Clone, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ObjectRef {
    pub resource: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub api_group: String,
    pub api_version: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subresource: String,
}

impl ObjectRef {
    /// Takes what the URL did not say from the object in the request's body.
    pub fn complete(&mut self, object: &Value) {
        let Self { name, uid, resource_version, .. } = self;
        for (field, key) in [(name, "name"), (uid, "uid"), (resource_version, "resourceVersion")] {
            if field.is_empty() {
                object.at("metadata").str_at(key).clone_into(field);
            }
        }
    }
}

/// Who sent a request, and how.
pub struct Caller {
    pub id: String,
    pub url: String,
    pub user: Option<UserInfo>,
    pub sources: Vec<IpAddr>,
    pub user_agent: String,
}

impl Caller {
    pub fn of<B>(id: &HeaderValue, user: Option<&UserInfo>, peer: IpAddr, request: &Request<B>) -> Self {
        let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
        let mut user_agent = request.headers().get(USER_AGENT).map(text).unwrap_or_default();
        if user_agent.len() > MAX_USER_AGENT_BYTES {
            user_agent.truncate(user_agent.floor_char_boundary(MAX_USER_AGENT_BYTES));
            user_agent.push_str("...TRUNCATED");
        }
        let (url, sources) = (redact::url(request.uri()), sources(request.headers(), peer));
        Self { id: text(id), url, user: user.cloned(), sources, user_agent }
    }
}

/// The addresses that the headers claim, and last the only one that is certain.
fn sources(headers: &HeaderMap, peer: IpAddr) -> Vec<IpAddr> {
    let parse = |text: &str| text.trim().parse::<IpAddr>().ok().map(|address| address.to_canonical());
    let mut sources: Vec<_> = media::header(headers, "x-forwarded-for").split(',').filter_map(parse).collect();
    sources.extend(parse(media::header(headers, "x-real-ip")).filter(|real| !sources.contains(real)));
    if sources.last() != Some(&peer) {
        sources.push(peer);
    }
    sources
}

#[derive(Default, Serialize)]
pub struct User<'a> {
    #[serde(skip_serializing_if = "str::is_empty")]
    username: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    uid: &'a str,
    #[serde(skip_serializing_if = "<[String]>::is_empty")]
    groups: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    extra: Option<&'a BTreeMap<String, Vec<String>>>,
}

impl<'a> From<&'a UserInfo> for User<'a> {
    fn from(user: &'a UserInfo) -> Self {
        let extra = Some(&user.extra).filter(|extra| !extra.is_empty());
        Self { username: &user.name, uid: &user.uid, groups: &user.groups, extra }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AuthenticationMetadata {
    pub impersonation_constraint: &'static str,
}

/// It has no `kind`, as in an `EventList`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Event<'a> {
    pub level: Level,
    #[serde(rename = "auditID")]
    pub audit_id: &'a str,
    pub stage: Stage,
    #[serde(rename = "requestURI")]
    pub request_uri: &'a str,
    pub verb: &'a str,
    pub user: User<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub impersonated_user: Option<User<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub authentication_metadata: Option<AuthenticationMetadata>,
    #[serde(rename = "sourceIPs")]
    pub source_ips: &'a [IpAddr],
    #[serde(skip_serializing_if = "str::is_empty")]
    pub user_agent: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub object_ref: Option<&'a ObjectRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_status: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_object: Option<&'a Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub response_object: Option<&'a Value>,
    pub request_received_timestamp: &'a str,
    pub stage_timestamp: &'a str,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<&'a str, &'a str>,
}

/// The annotation of an event whose objects were left out for their size.
pub const TRUNCATED: &str = "audit.k8s.io/truncated";

impl Event<'_> {
    pub fn encode(&self) -> Vec<u8> {
        // Only a map with keys that are not strings could fail.
        serde_json::to_vec(self).unwrap_or_default()
    }

    /// The event as it is encoded without its objects.
    pub fn encode_truncated(&self) -> Vec<u8> {
        let mut event = serde_json::to_value(self).unwrap_or_default();
        event.remove_at("requestObject");
        event.remove_at("responseObject");
        event.ensure_object("annotations").insert(TRUNCATED.to_owned(), "true".into());
        event.to_string().into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_socket_is_always_the_last_source() {
        #[rustfmt::skip]
        let cases = [
            ("",                           "",         "127.0.0.1"),
            ("10.0.0.1, bad, 10.0.0.2",    "10.0.0.1", "10.0.0.1 10.0.0.2 127.0.0.1"),
            ("127.0.0.1",                  "10.0.0.3", "127.0.0.1 10.0.0.3 127.0.0.1"),
            ("10.0.0.1, ::ffff:127.0.0.1", "",         "10.0.0.1 127.0.0.1"),
        ];
        for (forwarded, real, expected) in cases {
            let request = Request::get("/").header("x-forwarded-for", forwarded).header("x-real-ip", real);
            let sources = sources(request.headers_ref().unwrap(), [127, 0, 0, 1].into());
            assert_eq!(sources.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "), expected);
        }
    }
}
