//! OpenAPI documents for the served API. Each is built when it is first asked for.

mod custom;
mod descriptions;
mod models;
mod paths;
mod signposts;
mod v2;

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use keelson_primitives::GIT_VERSION;
use serde_json::{Map, Value, json};

use custom::Custom;
use models::Models;
use paths::Paths;

/// A served resource. The core group is `""`.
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
    group_versions: BTreeMap<String, Arc<GroupVersion>>,
    index: OnceLock<Document>,
    v2_json: OnceLock<Document>,
    v2_protobuf: OnceLock<Document>,
}

#[derive(Default)]
struct GroupVersion {
    resources: Vec<Resource>,
    /// Empty in a group version that is built in.
    custom: Vec<Custom>,
    document: OnceLock<Document>,
}

impl GroupVersion {
    fn hash(&self, path: &str) -> String {
        hash(&(path, &self.resources, &self.custom))
    }
}

/// The version of OpenAPI whose clients a document's schemas are for.
#[derive(Clone, Copy, PartialEq)]
enum Dialect {
    V2,
    V3,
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
        OpenApi::of(group_versions.into_iter().map(|(path, group_version)| (path, Arc::new(group_version))).collect())
    }

    /// The built-in resources with those of these CustomResourceDefinitions, in place of any earlier ones. It builds
    /// nothing, and shares the documents of the group versions that did not change.
    pub fn with_definitions(&self, definitions: impl IntoIterator<Item = Arc<Value>>) -> OpenApi {
        let mut defined = BTreeMap::<_, GroupVersion>::new();
        for custom in definitions.into_iter().flat_map(Custom::served_versions) {
            let (group, version) = custom.group_version();
            defined.entry(format!("apis/{group}/{version}")).or_default().custom.push(custom);
        }
        let mut group_versions = self.group_versions.clone();
        group_versions.retain(|_, group_version| group_version.custom.is_empty());
        for (path, mut new) in defined {
            new.custom.sort_by(|a, b| a.definition_name().cmp(b.definition_name()));
            let unchanged = self.group_versions.get(&path).filter(|old| old.hash(&path) == new.hash(&path)).cloned();
            group_versions.entry(path).or_insert_with(|| unchanged.unwrap_or_else(|| Arc::new(new)));
        }
        OpenApi::of(group_versions)
    }

    fn of(group_versions: BTreeMap<String, Arc<GroupVersion>>) -> OpenApi {
        OpenApi { group_versions, index: OnceLock::new(), v2_json: OnceLock::new(), v2_protobuf: OnceLock::new() }
    }

    /// The answer to `/openapi/v3`. It builds none of the documents that it lists.
    pub fn index(&self) -> &Document {
        self.index.get_or_init(|| {
            let entries = self.group_versions.iter().map(|(path, group_version)| {
                let url = format!("/openapi/v3/{path}?hash={}", group_version.hash(path));
                (path.clone(), json!({ "serverRelativeURL": url }))
            });
            let bytes = to_bytes(&json!({ "paths": entries.collect::<Map<_, _>>() }));
            Document { hash: hash(&bytes), bytes }
        })
    }

    /// The answer to `/openapi/v3/PATH`, where `path` is one that the index lists.
    pub fn document(&self, path: &str) -> Option<&Document> {
        let group_version = self.group_versions.get(path)?;
        Some(group_version.document.get_or_init(|| {
            let bytes = to_bytes(&build(path, group_version, Dialect::V3));
            Document { bytes, hash: group_version.hash(path) }
        }))
    }

    /// The answer to `/openapi/v2` as JSON.
    pub fn v2_json(&self) -> &Document {
        self.v2_json.get_or_init(|| self.build_v2(to_bytes))
    }

    /// The answer to `/openapi/v2` as protobuf.
    pub fn v2_protobuf(&self) -> &Document {
        self.v2_protobuf.get_or_init(|| self.build_v2(encode_v2_protobuf))
    }

    fn build_v2(&self, encode: fn(&Value) -> Bytes) -> Document {
        let documents = self.group_versions.iter().map(|(path, group_version)| build(path, group_version, Dialect::V2));
        let bytes = encode(&v2::merge(documents));
        Document { hash: hash(&bytes), bytes }
    }
}

/// Encodes any OpenAPI v2 document as protobuf. What does not fit the format is left out.
pub fn encode_v2_protobuf(document: &Value) -> Bytes {
    v2::protobuf::encode(document).into_boxed_slice().into()
}

fn build(root: &str, GroupVersion { resources, custom, .. }: &GroupVersion, dialect: Dialect) -> Value {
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
        document["paths"] = if let Some(first) = custom.first() {
            let mut paths = Paths::for_custom(&mut models, root, first.group_version());
            custom.iter().for_each(|custom| custom.publish(&mut paths, dialect));
            paths.finish().into()
        } else if resources.is_empty() {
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
