//! What extensions add to the OpenAPI documents.

use bytes::Bytes;
use keelson_openapi::{Document, OpenApi, encode_v2_protobuf};
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Aggregator;
use super::discovery::fingerprint;

/// The last v2 document, as JSON and as protobuf.
pub type Cache = [Mutex<Option<Document>>; 2];

impl Aggregator {
    /// The answer to `/openapi/v2`, from what extensions last gave. `None` if they add nothing to `local`.
    pub fn openapi_v2(&self, local: &OpenApi, as_protobuf: bool) -> Option<Document> {
        let mut extensions = self.table.all();
        extensions.sort_by_cached_key(|extension| extension.root());
        let published: Vec<_> =
            extensions.iter().filter_map(|it| Some((it.root(), it.description.lock().v2.clone()?))).collect();
        if published.is_empty() {
            return None;
        }
        let (local, mut cache) = (local.v2_json(), self.openapi[usize::from(as_protobuf)].lock());
        let sources: Vec<_> = published.iter().map(|(root, it)| (root, &it.hash)).collect();
        let hash = fingerprint(&(&local.hash, sources, as_protobuf));
        if cache.as_ref().is_none_or(|cached| cached.hash != hash) {
            let mut document: Value = serde_json::from_slice(&local.bytes).ok()?;
            published.iter().for_each(|(_, it)| it.document.add_to(&mut document));
            let bytes = if as_protobuf { encode_v2_protobuf(&document) } else { document.to_string().into() };
            *cache = Some(Document { bytes, hash });
        }
        cache.clone()
    }

    /// The answer to `/openapi/v3`, given the server's own.
    pub fn openapi_index(&self, local: &Document) -> Document {
        if !self.has_extensions() {
            return local.clone();
        }
        let mut index: Value = serde_json::from_slice(&local.bytes).unwrap_or_default();
        let paths = index.ensure_object("paths");
        for extension in self.table.all() {
            let (root, hash) = (extension.root(), extension.description.lock().v3_hash.clone());
            paths.remove(&root);
            if let Some(hash) = hash {
                // Clients keep a document with a hash for as long as the hash stays.
                let query = if hash.is_empty() { hash } else { format!("?hash={hash}") };
                let entry = json!({"serverRelativeURL": format!("/openapi/v3/{root}{query}")});
                paths.insert(root, entry);
            }
        }
        let bytes = Bytes::from(index.to_string());
        Document { hash: fingerprint(&bytes), bytes }
    }
}
