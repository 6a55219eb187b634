//! Turns objects into the representation that a client asked for.
//!
//! JSON of the stored version, whole or metadata only, is copied from the store without being parsed.

use std::sync::Arc;
use std::{io, mem, vec};

use bytes::Bytes;
use futures_util::stream;
use http::StatusCode;
use keelson_primitives::time::{self, Timestamp};
use keelson_primitives::{JsonExt, Status};
use keelson_schema::protobuf::ListEncoder;
use keelson_store::Object;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::list::Page;
use crate::call::Call;
use crate::custom::Custom;
use crate::registry::Served;
use crate::wire::body::{self, CHUNK_BYTES, Response};
use crate::wire::encode;
use crate::wire::media::{Accepted, Encoding, View};

const METADATA_HEAD: &[u8] = br#"{"kind":"PartialObjectMetadata","apiVersion":"meta.k8s.io/v1","metadata":"#;
/// A long conversion lets other requests run after this much stored JSON.
const BYTES_PER_TURN: usize = 64 << 10;

/// An object in its storage version.
pub enum Item {
    Stored(Arc<Object>),
    /// One that is not in the store, such as the result of a dry run.
    Tree(Value),
}

impl Item {
    fn into_tree(self) -> Value {
        match self {
            Self::Stored(object) => object.to_value(),
            Self::Tree(tree) => tree,
        }
    }
}

/// What a table's row carries besides its cells.
#[derive(Clone, Copy, Debug)]
enum RowObject {
    Nothing,
    Metadata,
    Whole,
}

/// As [`object_response`], for an object that may be of a custom resource.
pub async fn respond(call: &Call<'_>, code: StatusCode, item: Item) -> Result<Response, Status> {
    let Some(custom) = &call.served.custom else { return object_response(call, code, item) };
    let shown = match item {
        Item::Stored(mut object) => {
            Box::pin(custom.present(std::slice::from_mut(&mut object))).await?;
            Item::Stored(object)
        }
        Item::Tree(tree) => Item::Tree(Box::pin(custom.show(tree)).await?),
    };
    object_response(call, code, shown)
}

/// The response that shows one object, or its Scale if that is what the URL names.
pub fn object_response(call: &Call<'_>, code: StatusCode, item: Item) -> Result<Response, Status> {
    let encoding = call.accepted.encoding;
    let bytes = match call.served.scalable().filter(|_| call.target.subresource == "scale") {
        Some(scalable) => {
            let object = call.served.to_served(item.into_tree());
            if call.served.custom.is_some() && !object.has(scalable.spec_replicas) {
                let path = scalable.spec_replicas;
                return Err(Status::internal(format!("the spec replicas field \".{path}\" does not exist")));
            }
            let scale = scalable.read(&object);
            encode::tree(
                encoding,
                &if call.accepted.view == View::Table {
                    scale_table(scale, call.accepted.meta_version(), call.served.custom.is_some())
                } else {
                    scale
                },
            )?
            .into()
        }
        None => Renderer::new(call)?.object(item, true)?,
    };
    Ok(encode::document(code, encoding, bytes))
}

fn scale_table(scale: Value, meta_version: &str, shows_age: bool) -> Value {
    let mut cells =
        vec![json!(scale.name()), json!(scale.int_at("spec.replicas")), json!(scale.int_at("status.replicas"))];
    let mut columns = vec![
        ("Name", "string", "name", "The name of the object."),
        ("Desired", "integer", "", "The wanted number of replicas."),
        ("Available", "integer", "", "The observed number of replicas."),
    ];
    if shows_age {
        let created = time::parse(scale.str_at("metadata.creationTimestamp"));
        cells.push(created.map(|then| time::human_duration(Timestamp::now().duration_since(then).as_secs())).into());
        columns.push(("Age", "date", "", "The time since the object was created."));
    }
    let columns = columns.into_iter().map(|(name, cell_type, format, description)| {
        json!({"name": name, "type": cell_type, "format": format, "description": description, "priority": 0})
    });
    let object = json!({"kind": "PartialObjectMetadata", "apiVersion": meta_version, "metadata": scale.at("metadata")});
    let mut table =
        json!({"kind": "Table", "apiVersion": meta_version, "columnDefinitions": columns.collect::<Value>()});
    table.copy_from(&scale, "metadata.resourceVersion");
    table.set_at("rows", json!([{"cells": cells, "object": object}]));
    table
}

pub struct Renderer {
    pub served: Arc<Served>,
    pub accepted: Accepted,
    row_object: RowObject,
}

impl Renderer {
    pub fn new(call: &Call<'_>) -> Result<Self, Status> {
        let row_object = match call.query.text("includeObject") {
            "None" => RowObject::Nothing,
            "Object" => RowObject::Whole,
            "" | "Metadata" => RowObject::Metadata,
            _ if call.accepted.view != View::Table => RowObject::Metadata,
            other => {
                let rule = "must be 'Metadata', 'Object', 'None', or empty";
                return Err(Status::bad_request(format!("includeObject: Invalid value: {other:?}: {rule}")));
            }
        };
        Ok(Self { served: call.served.clone(), accepted: call.accepted, row_object })
    }

    /// Whether objects are sent exactly as they are stored.
    pub fn is_verbatim(&self) -> bool {
        self.accepted.view == View::Object && self.copies_json()
    }

    fn copies_json(&self) -> bool {
        self.accepted.encoding == Encoding::Json && !self.accepted.is_beta && self.served.is_stored_version()
    }

    /// Renderers of one collection that have the same name give the same bytes.
    pub fn name(&self) -> String {
        let stamp = self.served.custom.as_ref().map_or(0, Custom::stamp);
        format!("{} {stamp} {:?} {:?}", self.served.api_version, self.accepted, self.row_object)
    }

    /// One object by itself. A table lists its columns only if `with_columns`.
    pub fn object(&self, item: Item, with_columns: bool) -> Result<Bytes, Status> {
        let tree = match (self.accepted.view, item) {
            (View::MetadataList, _) => return Err(wrong_shape("PartialObjectMetadataList", "is not a list")),
            (View::Object, Item::Stored(object)) if self.copies_json() => return Ok(object.json().clone()),
            (View::Metadata, Item::Stored(object)) if self.copies_json() => {
                return Ok([METADATA_HEAD, raw_metadata(&object)?, b"}"].concat().into());
            }
            (View::Object, item) => self.served.to_served(item.into_tree()),
            (View::Metadata, item) => self.metadata_only(item.into_tree()),
            (View::Table, item) => {
                let object = item.into_tree();
                let mut metadata = json!({});
                metadata.copy_from(object.at("metadata"), "resourceVersion");
                let mut table = self.list_head(metadata, with_columns);
                table.ensure_array("rows").push(self.row(object));
                table
            }
        };
        Ok(encode::tree(self.accepted.encoding, &tree)?.into())
    }

    pub async fn list(self, Page { objects, metadata }: Page) -> Result<Response, Status> {
        let Accepted { encoding, view, .. } = self.accepted;
        if view == View::Metadata {
            return Err(wrong_shape("PartialObjectMetadata", "is a list"));
        }
        let mut head = self.list_head(metadata, true);
        let bytes = match encoding {
            Encoding::Json => return self.json_list(&head, objects),
            Encoding::Protobuf => {
                let ty = encode::builtin_type(head.str_at("apiVersion"), head.str_at("kind"))?;
                let mut list =
                    ListEncoder::new(ty, head.str_at("apiVersion"), head.at("metadata")).map_err(Status::internal)?;
                self.each_item(&objects, &mut |item| list.push(&item).map_err(Status::internal)).await?;
                list.finish()
            }
            Encoding::PrettyJson | Encoding::Yaml => {
                let items = head.ensure_array(self.items_key());
                self.each_item(&objects, &mut |item| {
                    items.push(item);
                    Ok(())
                })
                .await?;
                encode::tree(encoding, &head)?
            }
        };
        Ok(body::whole(StatusCode::OK, encoding.media_type(), bytes))
    }

    async fn each_item(
        &self,
        objects: &[Arc<Object>],
        take: &mut (dyn FnMut(Value) -> Result<(), Status> + Send),
    ) -> Result<(), Status> {
        let mut since_pause = 0;
        for object in objects {
            if since_pause >= BYTES_PER_TURN {
                tokio::task::yield_now().await;
                since_pause = 0;
            }
            since_pause += object.json().len();
            take(self.list_item(object.to_value()))?;
        }
        Ok(())
    }

    /// A short list is sent whole. A long one is written as the client reads it.
    fn json_list(self, head: &Value, objects: Vec<Arc<Object>>) -> Result<Response, Status> {
        // The type comes first, for readers that stream.
        let mut opening = String::from("{");
        for key in ["kind", "apiVersion", "metadata", "columnDefinitions"].into_iter().filter(|key| head.has(key)) {
            opening += &format!(r#""{key}":{},"#, head.at(key));
        }
        opening += &format!(r#""{}":["#, self.items_key());
        if objects.is_empty() && self.accepted.view == View::MetadataList {
            // Upstream writes no list at all here.
            return Ok(body::whole(StatusCode::OK, Encoding::Json.media_type(), opening.replace(":[", ":null}\n")));
        }
        let mut chunks = JsonList { renderer: self, objects: objects.into_iter(), opening: opening.into_bytes() };
        let first = chunks.next_chunk()?;
        if chunks.objects.len() == 0 {
            return Ok(body::whole(StatusCode::OK, Encoding::Json.media_type(), first));
        }
        let rest = std::iter::from_fn(move || (chunks.objects.len() > 0).then(|| chunks.next_chunk()));
        let all = std::iter::once(Ok(first)).chain(rest).map(|chunk| chunk.map_err(io::Error::other));
        Ok(body::streamed(Encoding::Json.media_type(), stream::iter(all)))
    }

    /// A list or table without its items.
    fn list_head(&self, mut metadata: Value, with_columns: bool) -> Value {
        let Served { resource, custom, .. } = &*self.served;
        let mut head = match self.accepted.view {
            View::Object => {
                if custom.is_some() && !metadata.has("continue") {
                    metadata.set_at("continue", "");
                }
                json!({"kind": self.served.list_kind(), "apiVersion": self.served.api_version})
            }
            View::Metadata | View::MetadataList => {
                json!({"kind": "PartialObjectMetadataList", "apiVersion": self.accepted.meta_version()})
            }
            View::Table => {
                let columns = with_columns.then(|| {
                    custom.as_ref().map_or_else(|| resource.column_definitions(), |it| it.columns().definitions())
                });
                json!({"kind": "Table", "apiVersion": self.accepted.meta_version(), "columnDefinitions": columns})
            }
        };
        head.set_at("metadata", metadata);
        head
    }

    fn items_key(&self) -> &'static str {
        if self.accepted.view == View::Table { "rows" } else { "items" }
    }

    /// A short list of objects that are not in the store, and so have no revision.
    pub fn unstored_list(self, objects: Vec<Value>) -> Result<Response, Status> {
        let (mut list, encoding) = (self.list_head(json!({}), true), self.accepted.encoding);
        list.ensure_array(self.items_key()).extend(objects.into_iter().map(|object| self.list_item(object)));
        Ok(encode::document(StatusCode::OK, encoding, encode::tree(encoding, &list)?))
    }

    fn list_item(&self, object: Value) -> Value {
        match self.accepted.view {
            // Clients have no type to tell them what the items of a custom list are.
            View::Object if self.served.custom.is_some() => object,
            View::Object => {
                let mut item = self.served.to_served(object);
                item.remove_at("kind");
                item.remove_at("apiVersion");
                item
            }
            View::Metadata | View::MetadataList => self.metadata_only(object),
            View::Table => self.row(object),
        }
    }

    fn metadata_only(&self, object: Value) -> Value {
        let mut partial = json!({"kind": "PartialObjectMetadata", "apiVersion": self.accepted.meta_version()});
        partial.set_at("metadata", self.served.to_served(object).remove_at("metadata"));
        partial
    }

    fn row(&self, object: Value) -> Value {
        let mut row = match &self.served.custom {
            Some(custom) => custom.columns().row(&object, Timestamp::now()),
            None => self.served.resource.table_row(&object, Timestamp::now()),
        };
        let shown = match self.row_object {
            RowObject::Nothing => Value::Null,
            RowObject::Metadata => self.metadata_only(object),
            RowObject::Whole => self.served.to_served(object),
        };
        row.set_at("object", shown);
        row
    }
}

/// The part of a JSON list that is still to be written.
struct JsonList {
    renderer: Renderer,
    objects: vec::IntoIter<Arc<Object>>,
    opening: Vec<u8>,
}

impl JsonList {
    fn next_chunk(&mut self) -> Result<Bytes, Status> {
        let mut chunk = mem::take(&mut self.opening);
        let (mut count, mut size) = (0, 0);
        while size < CHUNK_BYTES
            && let Some(object) = self.objects.as_slice().get(count)
        {
            (count, size) = (count + 1, size + object.json().len());
        }
        chunk.reserve(size);
        while count > 0
            && let Some(object) = self.objects.next()
        {
            self.write_item(&object, &mut chunk)?;
            if self.objects.len() > 0 {
                chunk.push(b',');
            }
            count -= 1;
        }
        if self.objects.len() == 0 {
            chunk.extend_from_slice(b"]}\n");
        }
        Ok(chunk.into())
    }

    fn write_item(&self, object: &Object, chunk: &mut Vec<u8>) -> Result<(), Status> {
        let pieces: [&[u8]; 3] = match self.renderer.accepted.view {
            View::Object if self.renderer.copies_json() && self.renderer.served.custom.is_some() => {
                [b"", object.json(), b""]
            }
            View::Object if self.renderer.copies_json() => [b"{", object.after_type(), b""],
            View::MetadataList if self.renderer.copies_json() => [METADATA_HEAD, raw_metadata(object)?, b"}"],
            _ => {
                return serde_json::to_writer(chunk, &self.renderer.list_item(object.to_value()))
                    .map_err(Status::internal);
            }
        };
        pieces.iter().for_each(|piece| chunk.extend_from_slice(piece));
        Ok(())
    }
}

/// The JSON of an object's metadata, which the store keeps ahead of the rest.
fn raw_metadata(object: &Object) -> Result<&[u8], Status> {
    let from_metadata = object.after_type().strip_prefix(br#""metadata":"#).unwrap_or_default();
    let metadata = serde::Deserialize::deserialize(&mut serde_json::Deserializer::from_slice(from_metadata));
    metadata.map(|raw: &RawValue| raw.get().as_bytes()).map_err(Status::internal)
}

fn wrong_shape(kind: &str, problem: &str) -> Status {
    Status::from_code(406, format!("you requested {kind}, but the requested object {problem}"))
}
