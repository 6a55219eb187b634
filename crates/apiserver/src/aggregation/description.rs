//! What an extension says of itself: its resources and its OpenAPI documents.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, ETAG, IF_NONE_MATCH};
use http::{HeaderValue, Request, Response, StatusCode};
use keelson_auth::{MASTERS_GROUP, UserInfo};
use keelson_primitives::JsonExt;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::discovery::fingerprint;
use super::extension::Extension;
use super::identity;
use super::swagger::Swagger;
use crate::outbound::Client;
use crate::server::Shared;

const JSON: &str = "application/json";
const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,\
    application/json;g=apidiscovery.k8s.io;v=v2beta1;as=APIGroupDiscoveryList";

/// The last that was heard, which outlives an outage.
#[derive(Clone, Default)]
pub struct Description {
    pub resources: Vec<Resource>,
    /// Whether the last check could read them.
    pub is_current: bool,
    pub v2: Option<Published>,
    /// The hash under which it lists its OpenAPI v3 document, if it has one.
    pub v3_hash: Option<String>,
}

/// An OpenAPI v2 document, and what tells it from the next.
#[derive(Clone)]
pub struct Published {
    pub document: Arc<Swagger>,
    pub hash: String,
    tag: Option<HeaderValue>,
}

impl Description {
    /// Returns whether anything changed. `None` stands for a list that could not be understood.
    pub fn take_resources(&mut self, resources: Option<Vec<Resource>>) -> bool {
        let was_current = std::mem::replace(&mut self.is_current, resources.is_some());
        let changed = resources.filter(|resources| *resources != self.resources);
        changed.map(|resources| self.resources = resources).is_some() || was_current != self.is_current
    }
}

/// An entry of aggregated discovery. It is typed because one field of the wrong type would make the whole merged
/// document unreadable to clients.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Resource {
    resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    response_kind: Option<Kind>,
    scope: String,
    singular_resource: String,
    verbs: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    short_names: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    categories: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subresources: Option<Vec<Subresource>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Subresource {
    subresource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    response_kind: Option<Kind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    accepted_types: Option<Vec<Kind>>,
    verbs: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
struct Kind {
    group: String,
    version: String,
    kind: String,
}

/// Asks an extension questions in the server's own name.
pub struct Reader<'a> {
    extension: &'a Extension,
    client: Client,
}

impl<'a> Reader<'a> {
    pub fn new(server: &Shared, extension: &'a Extension) -> Result<Self, String> {
        Ok(Self { extension, client: extension.client(server)? })
    }

    /// Fails unless the group version's own path answers, which is what makes an extension available.
    pub async fn resources(&self) -> Result<Option<Vec<Resource>>, String> {
        let Extension { group, version, .. } = self.extension;
        let legacy = self.get(&format!("/{}", self.extension.root()), JSON, None).await?;
        if !legacy.status().is_success() {
            return Err(format!("bad status: {}", legacy.status().as_u16()));
        }
        let aggregated = self.get("/apis", AGGREGATED, None).await.ok().filter(|it| it.status() == StatusCode::OK);
        let aggregated = aggregated.and_then(|answer| from_aggregated(answer.body(), group, version));
        Ok(aggregated.or_else(|| from_legacy(legacy.body(), group, version)))
    }

    pub async fn refresh_openapi(&self) -> Result<(), String> {
        let (v2, v3) = tokio::join!(self.refresh_v2(), self.refresh_v3());
        v2.and(v3)
    }

    async fn refresh_v2(&self) -> Result<(), String> {
        let known = self.extension.description.lock().v2.clone();
        let answer = self.get("/openapi/v2", JSON, known.as_ref().and_then(|it| it.tag.clone())).await?;
        let swagger = match answer.status() {
            StatusCode::NOT_MODIFIED => return Ok(()),
            StatusCode::NOT_FOUND => None,
            StatusCode::OK => {
                let (tag, hash) = (answer.headers().get(ETAG).cloned(), fingerprint(answer.body()));
                let document = match known.filter(|known| known.hash == hash) {
                    Some(known) => known.document,
                    None => self.parse_v2(answer.into_body()).await?,
                };
                Some(Published { document, tag, hash })
            }
            other => return Err(format!("/openapi/v2 answered {other}")),
        };
        self.extension.description.lock().v2 = swagger;
        Ok(())
    }

    async fn parse_v2(&self, bytes: Bytes) -> Result<Arc<Swagger>, String> {
        let root = self.extension.root();
        let parse = move || Swagger::extract(serde_json::from_slice(&bytes).map_err(|it| it.to_string())?, &root);
        let parsed = tokio::task::spawn_blocking(parse).await.map_err(|error| error.to_string())?;
        parsed.map(Arc::new).map_err(|fault| format!("/openapi/v2 is unusable: {fault}"))
    }

    async fn refresh_v3(&self) -> Result<(), String> {
        let answer = self.get("/openapi/v3", JSON, None).await?;
        let index: Value = match answer.status() {
            StatusCode::NOT_FOUND => Value::Null,
            StatusCode::OK => serde_json::from_slice(answer.body()).map_err(|error| error.to_string())?,
            other => return Err(format!("/openapi/v3 answered {other}")),
        };
        // Only the hash is taken, since clients would follow the URL with their own credentials.
        let url = index["paths"][self.extension.root()]["serverRelativeURL"].as_str();
        let hash = url.map(|url| url.split_once("hash=").map_or("", |(_, hash)| hash));
        let hash = hash.map(|hash| hash.chars().take_while(char::is_ascii_alphanumeric).collect());
        self.extension.description.lock().v3_hash = hash;
        Ok(())
    }

    async fn get(&self, path: &str, accept: &str, known: Option<HeaderValue>) -> Result<Response<Bytes>, String> {
        let request = Request::get(self.extension.url(path)).header(ACCEPT, accept).body(Bytes::new());
        let mut request = request.map_err(|error| error.to_string())?;
        request.headers_mut().extend(known.map(|tag| (IF_NONE_MATCH, tag)));
        let aggregator = UserInfo::new("system:kube-aggregator", &[MASTERS_GROUP]);
        identity::state(&aggregator, false, request.headers_mut()).map_err(|status| status.to_string())?;
        self.client.send(request).await.map_err(|error| error.to_string())
    }
}

fn from_aggregated(document: &[u8], group: &str, version: &str) -> Option<Vec<Resource>> {
    let list: Value = serde_json::from_slice(document).ok()?;
    let group = list.items_at("items").iter().find(|it| it.name() == group)?;
    let version = group.items_at("versions").iter().find(|it| it.str_at("version") == version)?;
    version.items_at("resources").iter().map(|resource| Resource::deserialize(resource).ok()).collect()
}

fn from_legacy(document: &[u8], group: &str, version: &str) -> Option<Vec<Resource>> {
    let list = serde_json::from_slice(document).ok().filter(Value::is_object)?;
    let mut resources = Vec::<Resource>::new();
    for entry in list.items_at("resources") {
        let text_or =
            |key, default: &str| Some(entry.str_at(key)).filter(|it| !it.is_empty()).unwrap_or(default).into();
        let strings = |key| entry.has(key).then(|| entry.strings_at(key).map(str::to_owned).collect::<Vec<_>>());
        let (group, version): (String, String) = (text_or("group", group), text_or("version", version));
        let response_kind = Some(Kind { group, version, kind: text_or("kind", "") });
        let (name, verbs) = (entry.str_at("name"), Some(strings("verbs").unwrap_or_default()));
        let (plural, subresource) = name.split_once('/').unwrap_or((name, ""));
        // A subresource may come before its resource, or without it, as custom metrics do.
        let at = resources.iter().position(|it| it.resource == plural).unwrap_or_else(|| {
            let scope = if entry.bool_at("namespaced") { "Namespaced" } else { "Cluster" }.to_owned();
            let response_kind = Some(Kind::default());
            resources.push(Resource { resource: plural.to_owned(), scope, response_kind, ..Resource::default() });
            resources.len() - 1
        });
        let resource = &mut resources[at];
        if subresource.is_empty() {
            resource.singular_resource = text_or("singularName", "");
            (resource.short_names, resource.categories) = (strings("shortNames"), strings("categories"));
            (resource.response_kind, resource.verbs) = (response_kind, verbs);
        } else {
            let described = Subresource { subresource: subresource.into(), response_kind, verbs, accepted_types: None };
            resource.subresources.get_or_insert_default().push(described);
        }
    }
    Some(resources)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_legacy_list_is_folded_into_resources() {
        let list = json!({"resources": [
            {"name": "cats/scale", "namespaced": true, "group": "autoscaling", "kind": "Scale", "verbs": ["get"]},
            {"name": "cats", "singularName": "cat", "namespaced": true, "kind": "Cat", "shortNames": ["c"]},
            {"name": "nodes/load", "kind": "MetricValueList"},
        ]});
        let resources = json!(from_legacy(list.to_string().as_bytes(), "a.io", "v1"));
        let scale = json!({"group": "autoscaling", "version": "v1", "kind": "Scale"});
        let cats = json!({
            "resource": "cats", "responseKind": {"group": "a.io", "version": "v1", "kind": "Cat"},
            "scope": "Namespaced", "singularResource": "cat", "verbs": [], "shortNames": ["c"],
            "subresources": [{"subresource": "scale", "responseKind": scale, "verbs": ["get"]}],
        });
        assert_eq!(resources[0], cats);
        assert_eq!([&resources[1]["scope"], &resources[1]["responseKind"]["kind"]], ["Cluster", ""]);
        assert_eq!(from_legacy(b"ok", "a.io", "v1"), None);
    }

    #[test]
    fn only_the_registered_version_is_taken_and_only_if_it_is_well_formed() {
        let read = |version, verbs: Value| {
            let versions = json!([{"version": "v1", "resources": [{"resource": "cats", "verbs": verbs}]}]);
            let list = json!({"items": [{"metadata": {"name": "a.io"}, "versions": versions}]});
            from_aggregated(list.to_string().as_bytes(), "a.io", version).map(|resources| resources.len())
        };
        assert_eq!([read("v1", json!(["get"])), read("v2", json!([])), read("v1", json!(7))], [Some(1), None, None]);
    }
}
