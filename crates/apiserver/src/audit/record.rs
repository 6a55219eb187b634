//! What is known of one audited request, and the events that it leaves at each stage.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::join_all;
use http::HeaderMap;
use http_body_util::BodyExt;
use keelson_auth::UserInfo;
use keelson_primitives::{JsonExt, Status, time};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::event::{Asked, AuthenticationMetadata, Caller, Event, ObjectRef, TRUNCATED};
use super::policy::{Level, Stage, Treatment};
use super::queue::Queue;
use super::redact::Sensitivity;
use super::{Backends, bodies};
use crate::wire::body::Response;
use crate::wire::media::Encoding;
use crate::wire::{encode, media};

tokio::task_local! {
    static CURRENT: Arc<Record>;
}

/// One audited request. If it is dropped before its last event, as when a watch ends, it sends that then.
pub struct Record {
    backends: Arc<Backends>,
    treatment: Treatment,
    verb: String,
    is_long_running: bool,
    caller: Caller,
    content_type: String,
    sensitivity: Sensitivity,
    received_at: String,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    object: Option<ObjectRef>,
    impersonated: Option<UserInfo>,
    impersonation_constraint: Option<&'static str>,
    annotations: BTreeMap<String, String>,
    request: Option<Value>,
    response: Option<Value>,
    /// The `Status` that was sent, if one was.
    status: Option<Value>,
    has_panicked: bool,
    has_ended: bool,
}

fn note(update: impl FnOnce(&Record)) {
    _ = CURRENT.try_with(|record| update(record));
}

/// Whether the current request is audited.
pub fn is_recording() -> bool {
    CURRENT.try_with(|_| ()).is_ok()
}

/// Whether the current request's object is recorded unredacted, so that an annotation may quote it.
pub fn records_request() -> bool {
    let is_quotable =
        |record: &Record| record.treatment.level >= Level::Request && record.sensitivity == Sensitivity::None;
    CURRENT.try_with(|record| is_quotable(record)).unwrap_or(false)
}

/// Annotates the current request's later events. The first value for a key stays.
pub fn annotate(key: &str, value: &dyn Display) {
    note(|record| _ = record.progress.lock().annotations.entry(key.to_owned()).or_insert_with(|| value.to_string()));
}

/// Notes the authorizer's verdict on the request itself.
pub fn note_decision(is_allowed: bool, reason: impl FnOnce() -> String) {
    if is_recording() {
        annotate("authorization.k8s.io/decision", &if is_allowed { "allow" } else { "forbid" });
        annotate("authorization.k8s.io/reason", &reason());
    }
}

pub fn note_impersonation(user: &UserInfo, constraint: Option<&'static str>) {
    note(|record| {
        let mut progress = record.progress.lock();
        (progress.impersonated, progress.impersonation_constraint) = (Some(user.clone()), constraint);
    });
}

/// Notes the decoded object of a create or an update.
pub fn note_object(object: &Value) {
    note(|record| {
        let mut progress = record.progress.lock();
        progress.object.iter_mut().for_each(|reference| reference.complete(object));
        if record.treatment.level >= Level::Request && progress.request.is_none() {
            progress.request = Some(record.cleaned(object.clone()));
        }
    });
}

/// Notes a request's body, which counts if it is a patch or the options of a delete.
pub fn note_body(bytes: &[u8]) {
    note(|record| {
        if record.treatment.level >= Level::Request {
            let body = || bodies::decode(&record.content_type, bytes);
            record.progress.lock().request = match record.verb.as_str() {
                "patch" => body().map(|patch| record.cleaned(patch)),
                "delete" | "deletecollection" => body().and_then(delete_options),
                _ => return,
            };
        }
    });
}

/// Only the fields of `DeleteOptions`, since some clients send the object itself.
fn delete_options(mut body: Value) -> Option<Value> {
    const FIELDS: [&str; 6] =
        ["apiVersion", "dryRun", "gracePeriodSeconds", "orphanDependents", "preconditions", "propagationPolicy"];
    body.as_object_mut()?.retain(|key, _| FIELDS.contains(&key.as_str()));
    body.set_at("kind", "DeleteOptions");
    Some(body)
}

/// Notes the `Status` with which the request is answered.
pub fn note_status(status: &Status) {
    note(|record| {
        let mut status = serde_json::to_value(status).unwrap_or_default();
        record.sensitivity.status(&mut status);
        record.progress.lock().status = Some(status);
    });
}

pub fn note_panic() {
    note(|record| record.progress.lock().has_panicked = true);
}

impl Record {
    pub(super) fn new(
        backends: Arc<Backends>,
        treatment: Treatment,
        asked: Asked,
        caller: Caller,
        headers: &HeaderMap,
    ) -> Self {
        Self {
            backends,
            treatment,
            is_long_running: asked.is_long_running(),
            verb: asked.verb,
            caller,
            content_type: media::content_type(headers).to_owned(),
            sensitivity: asked.object.as_ref().map_or(Sensitivity::None, Sensitivity::of),
            received_at: time::now_micro(),
            progress: Mutex::new(Progress { object: asked.object, ..Progress::default() }),
        }
    }

    /// Runs `answering`, with the request's events around it.
    pub async fn follow(self: Arc<Self>, answering: impl Future<Output = Response>) -> Response {
        let is_authenticated = self.caller.user.is_some();
        if is_authenticated && !self.send(Stage::RequestReceived).await {
            self.progress.lock().has_ended = true;
            return encode::status(Encoding::Json, &Status::internal("failed to store audit event"));
        }
        let response = CURRENT.scope(self.clone(), answering).await;
        let response = self.note_response(response).await;
        let has_panicked = self.progress.lock().has_panicked;
        if has_panicked {
            self.send(Stage::Panic).await;
        } else if !is_authenticated {
            self.progress.lock().has_ended = true;
            self.send(Stage::ResponseStarted).await;
        } else if self.is_long_running {
            self.send(Stage::ResponseStarted).await;
            if response.status().is_success() || response.status().is_informational() {
                let held = move |error| {
                    let _until_the_body_ends = &self;
                    error
                };
                return response.map(|body| body.map_err(held).boxed_unsync());
            }
            self.send(Stage::ResponseComplete).await;
        } else {
            self.send(Stage::ResponseComplete).await;
        }
        response
    }

    async fn note_response(&self, response: Response) -> Response {
        let (code, wants_body) = (response.status().as_u16(), self.treatment.level == Level::RequestResponse);
        let has_object = {
            let mut progress = self.progress.lock();
            let sent = progress.status.take();
            let mut summary = sent.clone().unwrap_or_else(|| json!({}));
            summary.ensure_object("").retain(|key, _| key != "kind" && key != "apiVersion");
            summary.set_at("metadata", json!({}));
            summary.set_at("code", code);
            progress.status = Some(summary);
            // Discovery answers with objects too, where health, metrics and OpenAPI do not.
            let is_api = progress.object.is_some() || self.caller.url.starts_with("/api");
            let has_object = sent.is_none() && is_api && !self.is_long_running;
            progress.response = sent.filter(|_| wants_body);
            has_object
        };
        if !(wants_body && has_object) {
            return response;
        }
        let (response, object) = bodies::peek(response).await;
        let mut progress = self.progress.lock();
        match object {
            Ok(object) => progress.response = object.map(|object| self.cleaned(object)),
            Err(bodies::TooLong) => _ = progress.annotations.insert(TRUNCATED.to_owned(), "true".to_owned()),
        }
        response
    }

    fn cleaned(&self, mut body: Value) -> Value {
        self.sensitivity.body(&mut body);
        if self.treatment.omits_managed_fields {
            bodies::omit_managed_fields(&mut body);
        }
        body
    }

    /// `false` if a backend that insists on it could not store the event.
    async fn send(&self, stage: Stage) -> bool {
        let sending = self.encode(stage).into_iter().map(|(queue, event)| queue.send(event));
        join_all(sending).await.into_iter().all(|may_go_on| may_go_on)
    }

    /// The event of `stage` for each backend, unless the policy omits it.
    fn encode(&self, stage: Stage) -> Vec<(&Queue, Bytes)> {
        let (mut progress, caller) = (self.progress.lock(), &self.caller);
        progress.has_ended |= matches!(stage, Stage::ResponseComplete | Stage::Panic);
        if self.treatment.omits(stage) {
            return Vec::new();
        }
        let now = if stage == Stage::RequestReceived { self.received_at.clone() } else { time::now_micro() };
        let event = Event {
            level: self.treatment.level,
            audit_id: &caller.id,
            stage,
            request_uri: &caller.url,
            verb: &self.verb,
            user: caller.user.as_ref().map(Into::into).unwrap_or_default(),
            impersonated_user: progress.impersonated.as_ref().map(Into::into),
            authentication_metadata: (progress.impersonation_constraint)
                .map(|impersonation_constraint| AuthenticationMetadata { impersonation_constraint }),
            source_ips: &caller.sources,
            user_agent: &caller.user_agent,
            object_ref: progress.object.as_ref(),
            response_status: progress.status.as_ref(),
            request_object: progress.request.as_ref(),
            response_object: progress.response.as_ref(),
            request_received_timestamp: &self.received_at,
            stage_timestamp: &now,
            annotations: progress.annotations.iter().map(|(key, value)| (key.as_str(), value.as_str())).collect(),
        };
        let whole = Bytes::from(event.encode());
        let fitted =
            |queue: &Queue| if queue.fits(whole.len()) { whole.clone() } else { event.encode_truncated().into() };
        self.backends.queues.iter().map(|queue| (queue, fitted(queue))).collect()
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let progress = self.progress.get_mut();
        if progress.has_ended {
            return;
        }
        progress.status.get_or_insert_with(|| {
            let message = "Timeout: the client left before the request was answered";
            json!({"metadata": {}, "status": "Failure", "reason": "Timeout", "message": message, "code": 504})
        });
        self.encode(Stage::ResponseComplete).into_iter().for_each(|(queue, event)| queue.offer(event));
    }
}
