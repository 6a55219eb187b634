//! The verbs of one resource.

use futures_util::future::BoxFuture;
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

use crate::client::{Call, JSON};
use crate::resource::root_path;
use crate::{Client, DeleteOptions, Error, ListOptions, Patch, Reply, Resource, Result, Watch};

const METADATA: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json";
const METADATA_LIST: &str = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1,application/json";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b':');

/// A request on its way. It borrows nothing, and is sent when first polled.
type Pending = BoxFuture<'static, Result<Reply>>;

/// The objects of one resource, in one namespace or all.
#[derive(Clone)]
pub struct Api {
    client: Client,
    path: String,
    subresource: Option<&'static str>,
    metadata_only: bool,
    dry_run: bool,
}

impl Api {
    pub(crate) fn new(client: Client, resource: &Resource, namespace: &str) -> Self {
        let mut path = root_path(&resource.api_version);
        if resource.namespaced && !namespace.is_empty() {
            path.push_str("/namespaces");
            push_segment(&mut path, namespace);
        }
        push_segment(&mut path, &resource.plural);
        Self { client, path, subresource: None, metadata_only: false, dry_run: false }
    }

    /// Directs `get`, `post`, `replace` and `patch` at a subresource, such as `status`.
    #[must_use]
    pub fn subresource(self, name: &'static str) -> Self {
        Self { subresource: Some(name), ..self }
    }

    /// Asks for only the metadata of objects. A server that cannot do so sends them whole.
    #[must_use]
    pub fn metadata_only(self) -> Self {
        Self { metadata_only: true, ..self }
    }

    /// Has the server check each write and store nothing.
    #[must_use]
    pub fn dry_run(self) -> Self {
        Self { dry_run: true, ..self }
    }

    /// Reads an object.
    pub fn get(&self, name: &str) -> Pending {
        self.send(self.object_call(Method::GET, name, ""))
    }

    /// Reads a list, or one page of it.
    pub fn list(&self, options: &ListOptions) -> Pending {
        self.send(Ok(self.list_call(Method::GET, options)))
    }

    /// Creates an object.
    pub fn create(&self, object: &impl Serialize) -> Pending {
        let call = Call { method: Method::POST, uri: self.path.clone(), accept: self.accept(), body: None };
        self.send_body(Ok(call), JSON, serde_json::to_vec(object))
    }

    /// Posts to an object's subresource, such as `binding` or `token`.
    pub fn post(&self, name: &str, body: &impl Serialize) -> Pending {
        self.send_body(self.object_call(Method::POST, name, ""), JSON, serde_json::to_vec(body))
    }

    /// Replaces an object.
    pub fn replace(&self, name: &str, object: &impl Serialize) -> Pending {
        self.send_body(self.object_call(Method::PUT, name, ""), JSON, serde_json::to_vec(object))
    }

    /// Patches an object.
    pub fn patch(&self, name: &str, kind: Patch<'_>, patch: &impl Serialize) -> Pending {
        let call = self.object_call(Method::PATCH, name, &kind.query());
        self.send_body(call, kind.content_type(), serde_json::to_vec(patch))
    }

    /// Deletes an object. The reply is the object or a `Status`, depending on the kind.
    pub fn delete(&self, name: &str, options: &DeleteOptions<'_>) -> Pending {
        self.send_body(self.object_call(Method::DELETE, name, ""), JSON, self.delete_body(options))
    }

    /// Deletes every object that `which` selects.
    pub fn delete_collection(&self, which: &ListOptions, options: &DeleteOptions<'_>) -> Pending {
        self.send_body(Ok(self.list_call(Method::DELETE, which)), JSON, self.delete_body(options))
    }

    /// Streams changes and bookmarks.
    pub async fn watch(&self, options: &ListOptions) -> Result<Watch> {
        let uri = with_query(format!("{}?watch=true&allowWatchBookmarks=true", self.path), '&', &options.query());
        let body = self.client.stream(Call { method: Method::GET, uri, accept: self.accept(), body: None }).await?;
        Ok(Watch::new(body))
    }

    /// A server reads a deletion's options from its body alone, so a dry run must be asked for there.
    fn delete_body(&self, options: &DeleteOptions<'_>) -> serde_json::Result<Vec<u8>> {
        let mut body = options.body();
        if self.dry_run {
            body["dryRun"] = ["All"].into();
        }
        serde_json::to_vec(&body)
    }

    fn accept(&self) -> &'static str {
        if self.metadata_only { METADATA } else { JSON }
    }

    fn list_call(&self, method: Method, options: &ListOptions) -> Call {
        let accept = if self.metadata_only { METADATA_LIST } else { JSON };
        Call { method, uri: with_query(self.path.clone(), '?', &options.query()), accept, body: None }
    }

    fn object_call(&self, method: Method, name: &str, query: &str) -> Result<Call> {
        // Such a name would address the collection or its parent, and a delete would then take everything.
        if matches!(name, "" | "." | "..") || name.contains('/') {
            return Err(Error::Request(format!("{name:?} is not the name of an object in {}", self.path)));
        }
        let mut path = self.path.clone();
        for segment in [name].into_iter().chain(self.subresource) {
            push_segment(&mut path, segment);
        }
        Ok(Call { method, uri: with_query(path, '?', query), accept: self.accept(), body: None })
    }

    fn send_body(&self, call: Result<Call>, media_type: &'static str, body: serde_json::Result<Vec<u8>>) -> Pending {
        self.send(call.and_then(|call| Ok(Call { body: Some((media_type, body?.into())), ..call })))
    }

    fn send(&self, call: Result<Call>) -> Pending {
        let (client, dry_run) = (self.client.clone(), self.dry_run);
        Box::pin(async move {
            let mut call = call?;
            if dry_run && call.method != Method::GET {
                call.uri.push_str(if call.uri.contains('?') { "&dryRun=All" } else { "?dryRun=All" });
            }
            client.call(call).await
        })
    }
}

fn push_segment(path: &mut String, segment: &str) {
    path.push('/');
    path.extend(utf8_percent_encode(segment, ESCAPED));
}

fn with_query(mut uri: String, separator: char, query: &str) -> String {
    if !query.is_empty() {
        uri.push(separator);
        uri.push_str(query);
    }
    uri
}
