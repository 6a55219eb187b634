//! Splits a watch response into events, without parsing their objects.

use bytes::Bytes;
use http_body_util::BodyExt;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Body, Error, Result};

/// What a watch event reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventType {
    /// The object was created, or began to match the selector.
    Added,
    /// The object changed.
    Modified,
    /// The object is gone, or ceased to match the selector.
    Deleted,
    /// Nothing changed up to the object's resourceVersion.
    Bookmark,
}

/// One change.
#[derive(Clone, Debug)]
pub struct WatchEvent {
    /// What happened.
    pub kind: EventType,
    /// The object's JSON, not yet checked.
    pub object: Bytes,
}

/// A stream of changes.
pub struct Watch {
    body: Body,
    /// The rest of the latest frame.
    unread: Bytes,
    /// The start of a line that spans frames.
    partial: Vec<u8>,
}

impl Watch {
    pub(crate) fn new(body: Body) -> Self {
        Self { body, unread: Bytes::new(), partial: Vec::new() }
    }

    /// The next event, or `None` once the server ends the watch. An `ERROR` event is an error. Cancel safe.
    pub async fn next(&mut self) -> Result<Option<WatchEvent>> {
        loop {
            if let Some(end) = memchr::memchr(b'\n', &self.unread) {
                let mut line = self.unread.split_to(end + 1);
                if !self.partial.is_empty() {
                    self.partial.extend_from_slice(&line);
                    line = std::mem::take(&mut self.partial).into();
                }
                if !line.trim_ascii().is_empty() {
                    return parse(&line).map(Some);
                }
                continue;
            }
            self.partial.extend_from_slice(&std::mem::take(&mut self.unread));
            // A line that the end of the stream cut short is dropped: the next watch sends it again.
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.unread = frame?.into_data().unwrap_or_default();
        }
    }
}

fn parse(line: &Bytes) -> Result<WatchEvent> {
    #[derive(Deserialize)]
    struct Envelope<'a> {
        #[serde(rename = "type")]
        kind: &'a str,
        #[serde(borrow)]
        object: &'a RawValue,
    }

    let (kind, object) = match split_usual_layout(line) {
        Some(parts) => parts,
        None => serde_json::from_slice(line)
            .map(|event: Envelope| (event.kind.as_bytes(), event.object.get().as_bytes()))?,
    };
    let kind = match kind {
        b"ADDED" => EventType::Added,
        b"MODIFIED" => EventType::Modified,
        b"DELETED" => EventType::Deleted,
        b"BOOKMARK" => EventType::Bookmark,
        _ => return Err(Error::from_body(500, object)),
    };
    Ok(WatchEvent { kind, object: line.slice_ref(object) })
}

/// Servers write `{"type":"ADDED","object":{...}}`, whose object can be cut out without a scan.
fn split_usual_layout(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let rest = line.trim_ascii_end().strip_prefix(br#"{"type":""#)?.strip_suffix(b"}")?;
    let (kind, rest) = rest.split_at(memchr::memchr(b'"', rest)?);
    let object = rest.strip_prefix(br#"","object":"#)?;
    object.ends_with(b"}").then_some((kind, object))
}
