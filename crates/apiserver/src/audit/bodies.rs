//! Reads the bodies of requests and responses back into trees, whatever their encoding.

use std::io::Read;

use bytes::Bytes;
use flate2::read::GzDecoder;
use futures_util::{StreamExt, stream};
use http::header::CONTENT_ENCODING;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use keelson_primitives::JsonExt;
use keelson_schema::{json, protobuf, yaml};
use serde_json::Value;

use crate::wire::body::{self, Response};
use crate::wire::media;

/// A longer response is left out of its event, since its tree would take ten times as much memory.
const MAX_RESPONSE_BYTES: usize = 4 << 20;

/// A response that is too long to record.
pub struct TooLong;

pub fn decode(content_type: &str, bytes: &[u8]) -> Option<Value> {
    if content_type.starts_with("application/vnd.kubernetes.protobuf") {
        protobuf::decode(bytes).ok()
    } else {
        let as_yaml = || content_type.contains("yaml").then(|| yaml::decode(bytes).ok()).flatten();
        json::parse(bytes).ok().or_else(|| Some(as_yaml()?.value))
    }
}

/// The object in a finite response, and a response that still has all of its body to send.
pub async fn peek(response: Response) -> (Response, Result<Option<Value>, TooLong>) {
    let (head, mut rest) = response.into_parts();
    let (mut seen, mut failure) = (Vec::new(), None);
    while seen.len() <= MAX_RESPONSE_BYTES && failure.is_none() {
        match rest.frame().await {
            Some(Ok(frame)) => seen.extend_from_slice(frame.data_ref().map_or(&[][..], |data| data)),
            Some(Err(error)) => failure = Some(error),
            None => {
                let is_compressed = head.headers.contains_key(CONTENT_ENCODING);
                let plain = if is_compressed { gunzip(&seen).map(Some) } else { Ok(None) };
                let content_type = media::content_type(&head.headers);
                let object = plain.map(|plain| decode(content_type, plain.as_ref().unwrap_or(&seen)));
                return (Response::from_parts(head, body::full(seen.into())), object);
            }
        }
    }
    let start = stream::iter([Ok(Bytes::from(seen))].into_iter().chain(failure.map(Err)));
    let whole = StreamBody::new(start.chain(rest.into_data_stream()).map(|chunk| chunk.map(Frame::data)));
    (Response::from_parts(head, whole.boxed_unsync()), Err(TooLong))
}

fn gunzip(compressed: &[u8]) -> Result<Vec<u8>, TooLong> {
    let mut plain = Vec::new();
    match GzDecoder::new(compressed).take(MAX_RESPONSE_BYTES as u64 + 1).read_to_end(&mut plain) {
        Ok(..=MAX_RESPONSE_BYTES) => Ok(plain),
        _ => Err(TooLong),
    }
}

/// Removes the managed fields of an object, or of those in a list or a table.
pub fn omit_managed_fields(body: &mut Value) {
    const PATH: &str = "metadata.managedFields";
    body.remove_at(PATH);
    body.items_at_mut("items").iter_mut().for_each(|item| _ = item.remove_at(PATH));
    for object in body.items_at_mut("rows").iter_mut().filter_map(|row| row.at_mut("object")) {
        object.remove_at(PATH);
    }
}
