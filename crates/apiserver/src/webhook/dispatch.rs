//! Runs a phase's webhooks over a request, and acts on their answers.

use std::time::Instant;

use futures_util::future::join_all;
use keelson_patch::try_json_patch;
use keelson_primitives::{Status, names};
use serde_json::{Value, json};

use super::Phase;
use super::hook::{Failure, Hook};
use super::review::{self, Answer, JSON_PATCH};
use crate::admission::{Attributes, Reinvocation, View};
use crate::audit;

/// One after another, each seeing what those before it made of the object.
pub async fn mutate(attributes: &Attributes<'_>, object: &mut Value, memory: &mut Reinvocation) -> Result<(), Status> {
    for (index, hook) in attributes.call.server.webhooks.mutating.hooks(attributes).iter().enumerate() {
        let key = format!("{}/{}", hook.configuration, hook.name);
        if memory.skips(&key) {
            continue;
        }
        let Some(view) = hook.select(attributes, object).await? else { continue };
        let turn = Turn { attributes, hook, round: memory.round(), index, started: Instant::now() };
        let edited = turn.conclude(turn.edit(&view).await).map(|edited| edited.flatten().filter(|it| *it != *object));
        drop(view);
        let has_changed = matches!(edited, Ok(Some(_)));
        turn.note("mutation", json!({"mutated": has_changed}));
        if let Some(edited) = edited? {
            *object = edited;
        }
        memory.ran(&key, has_changed, hook.is_reinvoked);
    }
    Ok(())
}

/// All at once. Of several refusals, the client gets that of the earliest webhook.
pub async fn validate(attributes: &Attributes<'_>, object: &Value) -> Result<(), Status> {
    let (hooks, mut selected) = (attributes.call.server.webhooks.validating.hooks(attributes), Vec::new());
    for hook in &hooks {
        if let Some(view) = hook.select(attributes, object).await? {
            selected.push((hook, view));
        }
    }
    let mut turns = Vec::new();
    for (index, (hook, view)) in selected.iter().enumerate() {
        let turn = Turn { attributes, hook, round: 0, index, started: Instant::now() };
        turns.push(async move { turn.conclude(turn.ask(view).await) });
    }
    join_all(turns).await.into_iter().try_for_each(|outcome| outcome.map(drop))
}

/// One call of one webhook.
struct Turn<'a> {
    attributes: &'a Attributes<'a>,
    hook: &'a Hook,
    round: u8,
    index: usize,
    started: Instant,
}

impl Turn<'_> {
    /// The answer, if it allows the request. Its warnings and annotations count either way.
    async fn ask(&self, view: &View<'_>) -> Result<Answer, Failure> {
        let mut answer = self.hook.call(self.attributes, view).await?;
        for (key, value) in &answer.annotations {
            let key = format!("{}/{key}", self.hook.name);
            if names::qualified_name(&key).is_empty() {
                audit::annotate(&key, value);
            }
        }
        self.attributes.call.warn(answer.warnings.drain(..).filter(|warning| !warning.is_empty()).collect());
        match &answer.denial {
            Some(status) => Err(Failure::Denied(review::denial(&self.hook.name, status))),
            None => Ok(answer),
        }
    }

    /// The object as the webhook patched it, if it did.
    async fn edit(&self, view: &View<'_>) -> Result<Option<Value>, Failure> {
        let (answer, name) = (self.ask(view).await?, &self.hook.name);
        if answer.patch.is_empty() {
            return Ok(None);
        }
        let operations: Option<Vec<serde_json::Map<String, Value>>> = serde_json::from_slice(&answer.patch)
            .map_err(|error| Failure::Call(format!("received undecodable patch in webhook response: {error}")))?;
        let Some(patch) = operations.filter(|it| !it.is_empty()).map(Value::from) else { return Ok(None) };
        if view.object.is_null() {
            return Err(Failure::Other(Status::internal(format!(
                "admission webhook {name:?} attempted to modify the object, which is not supported for this operation"
            ))));
        }
        if answer.patch_type != JSON_PATCH {
            return Err(Failure::Call(format!("unsupported patch type {:?}", answer.patch_type)));
        }
        if audit::records_request() {
            self.note("patch", json!({"patch": patch, "patchType": JSON_PATCH}));
        }
        let mut edited = Value::clone(&view.object);
        try_json_patch(&mut edited, patch).map_err(|why| {
            Failure::Other(Status::internal(format!("the patch of admission webhook {name:?} does not apply: {why}")))
        })?;
        self.attributes.adopt(&view.version, edited).await.map(Some).map_err(Failure::Other)
    }

    /// Counts the call and applies the failure policy. `None` for a failure that is ignored.
    fn conclude<T>(&self, outcome: Result<T, Failure>) -> Result<Option<T>, Status> {
        let (hook, metrics) = (self.hook, &self.attributes.call.server.webhooks.metrics);
        metrics.observe(hook, self.attributes.operation(), self.started.elapsed(), outcome.as_ref().err());
        match outcome {
            Ok(done) => Ok(Some(done)),
            Err(Failure::Call(why)) if hook.fails_open => {
                tracing::warn!(webhook = hook.name, "failed calling webhook, failing open: {why}");
                let phase = if hook.phase == Phase::Mutating { "mutation" } else { "validating" };
                audit::annotate(&self.audit_key(&format!("failed-open.{phase}")), &hook.name);
                Ok(None)
            }
            Err(Failure::Call(why)) => Err(Status::internal(format!("failed calling webhook {:?}: {why}", hook.name))),
            Err(Failure::Denied(status) | Failure::Other(status)) => Err(status),
        }
    }

    fn note(&self, topic: &str, mut facts: Value) {
        if audit::is_recording() {
            facts["configuration"] = self.hook.configuration.as_str().into();
            facts["webhook"] = self.hook.name.as_str().into();
            audit::annotate(&self.audit_key(topic), &facts);
        }
    }

    fn audit_key(&self, topic: &str) -> String {
        format!("{topic}.webhook.admission.k8s.io/round_{}_index_{}", self.round, self.index)
    }
}
