//! OpenAPI documents for the served API. Each is built when it is first asked for.

mod descriptions;
mod models;
mod paths;
mod signposts;
mod v2;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::OnceLock;

use bytes::Bytes;
use keelson_primitives::GIT_VERSION;
use serde_json::{Map, Value, json};

use models::Models;
use paths::Paths;

/// A served resource of a built-in kind. The core group is `""`.
#[derive(Clone, Debug, Hash)]
pub struct Resource {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub kind: String,
    pub namespaced: bool,
    /// Whether a delete answers with the object, and not with a `Status`.
    pub returns_deleted_object: bool,
    /// As in discovery: `get`, `list`, `deletecollection` and so on.
    pub verbs: Vec<String>,
    pub subresources: Vec<Subresource>,
}

/// A subresource, with the group, version and kind that discovery gives for it.
#[derive(Clone, Debug, Hash)]
pub struct Subresource {
    pub name: String,
    pub group: String,
    pub version: String,
    pub kind: String,
    pub verbs: Vec<String>,
}

/// An encoded document.
#[derive(Clone, Debug)]
pub struct Document {
    pub bytes: Bytes,
    /// Changes whenever the contents do. It is the ETag, and the `hash` in the index's URLs.
    pub hash: String,
}

/// The documents for a set of resources.
pub struct OpenApi {
    /// By path below `/openapi/v3/`. The paths above the group versions have no resources.
    group_versions: BTreeMap<String, GroupVersion>,
    index: OnceLock<Document>,
    v2_json: OnceLock<Document>,
    v2_protobuf: OnceLock<Document>,
}

#[derive(Default)]
struct GroupVersion {
    resources: Vec<Resource>,
    document: OnceLock<Document>,
}

impl OpenApi {
    /// Only sorts the resources by group version.
    pub fn new(resources: Vec<Resource>) -> OpenApi {
        let mut group_versions = BTreeMap::<_, GroupVersion>::new();
        group_versions.extend(signposts::FIXED.map(|path| (path.to_owned(), GroupVersion::default())));
        for resource in resources {
            if !resource.group.is_empty() {
                group_versions.entry(format!("apis/{}", resource.group)).or_default();
            }
            let path = match resource.group.as_str() {
                "" => format!("api/{}", resource.version),
                group => format!("apis/{group}/{}", resource.version),
            };
            group_versions.entry(path).or_default().resources.push(resource);
        }
        OpenApi { group_versions, index: OnceLock::new(), v2_json: OnceLock::new(), v2_protobuf: OnceLock::new() }
    }

    /// The answer to `/openapi/v3`. It builds none of the documents that it lists.
    pub fn index(&self) -> &Document {
        self.index.get_or_init(|| {
            let entries = self.group_versions.iter().map(|(path, group_version)| {
                let url = format!("/openapi/v3/{path}?hash={}", hash(&(path, &group_version.resources)));
                (path.clone(), json!({ "serverRelativeURL": url }))
            });
            let bytes = to_bytes(&json!({ "paths": entries.collect::<Map<_, _>>() }));
            Document { hash: hash(&bytes), bytes }
        })
    }

    /// The answer to `/openapi/v3/PATH`, where `path` is one that the index lists.
    pub fn document(&self, path: &str) -> Option<&Document> {
        let GroupVersion { resources, document } = self.group_versions.get(path)?;
        Some(document.get_or_init(|| {
            let bytes = to_bytes(&build(path, resources));
            Document { bytes, hash: hash(&(path, resources)) }
        }))
    }

    /// The answer to `/openapi/v2` as JSON.
    pub fn v2_json(&self) -> &Document {
        self.v2_json.get_or_init(|| self.build_v2(to_bytes))
    }

    /// The answer to `/openapi/v2` as protobuf.
    pub fn v2_protobuf(&self) -> &Document {
        self.v2_protobuf
            .get_or_init(|| self.build_v2(|document| v2::protobuf::encode(document).into_boxed_slice().into()))
    }

    fn build_v2(&self, encode: fn(&Value) -> Bytes) -> Document {
        let documents = self.group_versions.iter().map(|(path, GroupVersion { resources, .. })| build(path, resources));
        let bytes = encode(&v2::merge(documents));
        Document { hash: hash(&bytes), bytes }
    }
}

fn build(root: &str, resources: &[Resource]) -> Value {
    let group_version = resources.first().map_or(("", "v1"), |first| (first.group.as_str(), first.version.as_str()));
    let bearer = json!({
        "type": "apiKey", "name": "authorization", "in": "header", "description": "Bearer Token authentication",
    });
    let mut document = json!({
        "openapi": "3.0.0",
        "info": { "title": "Kubernetes", "version": GIT_VERSION },
        "components": { "securitySchemes": { "BearerToken": bearer } },
    });
    descriptions::with(|descriptions| {
        let mut models = Models::new(descriptions, group_version);
        document["paths"] = if resources.is_empty() {
            signposts::paths(&mut models, root).into()
        } else {
            let mut paths = Paths::new(&mut models, root, group_version);
            resources.iter().for_each(|resource| paths.add(resource));
            paths.finish().into()
        };
        document["components"]["schemas"] = models.finish().into();
    });
    document
}

/// A document follows from this build and its input, so their hash can be given before it exists.
fn hash(input: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    (env!("OPENAPI_FINGERPRINT"), GIT_VERSION, input).hash(&mut hasher);
    format!("{:016X}", hasher.finish())
}

fn to_bytes(value: &Value) -> Bytes {
    serde_json::to_vec(value).expect("a Value can always be written").into_boxed_slice().into()
}

fn capitalized(word: &str) -> String {
    let mut characters = word.chars();
    characters.next().map(|first| first.to_ascii_uppercase()).into_iter().chain(characters).collect()
}

#[cfg(test)]
mod tests;
