//! One webhook: whether it wants a request, and the call to it.

use std::sync::OnceLock;
use std::time::Duration;

use keelson_kinds::validation::environments::Compiler;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;
use tokio::sync::Semaphore;
use uuid::Uuid;

use super::review::{self, Answer};
use super::{Phase, Webhooks};
use crate::admission::{Attributes, Conditions, Criteria, View};
use crate::flow;
use crate::outbound::{self, Backoff, Client};

/// A request that waits for a webhook gives up its seat, so this is what bounds the memory behind a dead one.
const MAX_CALLS: usize = 512;
/// A patch may replace the whole of the largest object, and travels in base64.
const MAX_ANSWER_BYTES: usize = 8 << 20;

/// Why a webhook did not let a request pass.
pub enum Failure {
    /// It could not be asked, or its answer made no sense. Its failure policy decides.
    Call(String),
    Denied(Status),
    /// The request fails whatever the failure policy.
    Other(Status),
}

pub struct Hook {
    pub phase: Phase,
    pub configuration: String,
    pub name: String,
    pub fails_open: bool,
    pub is_reinvoked: bool,
    has_side_effects: bool,
    timeout: Duration,
    review_version: Option<review::Version>,
    criteria: Criteria,
    conditions: Conditions,
    client_config: Value,
    client: OnceLock<Client>,
    calls: Semaphore,
}

impl Hook {
    pub fn new(phase: Phase, configuration: &str, webhook: &Value) -> Self {
        Self {
            phase,
            configuration: configuration.to_owned(),
            name: webhook.str_at("name").to_owned(),
            fails_open: webhook.str_at("failurePolicy") == "Ignore",
            is_reinvoked: webhook.str_at("reinvocationPolicy") == "IfNeeded",
            has_side_effects: !matches!(webhook.str_at("sideEffects"), "None" | "NoneOnDryRun"),
            timeout: Duration::from_secs(webhook.i64_at("timeoutSeconds").map_or(10, i64::unsigned_abs)),
            review_version: webhook.strings_at("admissionReviewVersions").find_map(review::Version::parse),
            criteria: Criteria::new(webhook),
            conditions: Conditions::compile(webhook.items_at("matchConditions"), &Compiler::new(false)),
            client_config: webhook.at("clientConfig").clone(),
            client: OnceLock::new(),
            calls: Semaphore::new(MAX_CALLS),
        }
    }

    /// The request as this webhook is to see it, if it is to.
    pub async fn select<'v>(
        &self,
        attributes: &'v Attributes<'_>,
        object: &'v Value,
    ) -> Result<Option<View<'v>>, Status> {
        let Some(version) = self.criteria.select(attributes, object)? else { return Ok(None) };
        let view = attributes.view(&version, object).await?;
        match self.conditions.hold(attributes, &view, &Value::Null).await {
            Ok(holds) => Ok(holds.then_some(view)),
            Err(_) if self.fails_open => Ok(None),
            Err(fault) => Err(attributes.forbidden(fault)),
        }
    }

    pub async fn call(&self, attributes: &Attributes<'_>, view: &View<'_>) -> Result<Answer, Failure> {
        let name = &self.name;
        if attributes.request.dry_run && self.has_side_effects {
            let refusal = Status::bad_request(format!("admission webhook {name:?} does not support dry run"));
            return Err(Failure::Other(refusal));
        }
        let unknown = || Failure::Call("webhook does not accept known AdmissionReview versions (v1, v1beta1)".into());
        let version = self.review_version.ok_or_else(unknown)?;
        let client = self.client(&attributes.call.server.webhooks);
        let client = client.map_err(|error| Failure::Call(format!("could not get REST client: {error}")))?;
        // Not for the failure policy to decide, or a flood would get requests past a webhook that works.
        let Ok(_place) = self.calls.try_acquire() else {
            let message = format!("too many requests are waiting for admission webhook {name:?}");
            return Err(Failure::Other(Status::too_many_requests(message, 1)));
        };

        let uid = Uuid::new_v4().to_string();
        let body = review::request(version, &uid, view).map_err(|error| Failure::Other(Status::internal(error)))?;
        let answer = flow::unseated(client.post_json(body.into(), Backoff::NONE)).await.map_err(|error| {
            let why = match error {
                outbound::Error::Timeout(_) => "context deadline exceeded".to_owned(),
                other => other.to_string(),
            };
            Failure::Call(format!("failed to call webhook: Post \"{}\": {why}", client.url()))
        })?;
        review::answer(version, self.phase, &uid, &answer)
            .map_err(|fault| Failure::Call(format!("received invalid webhook response: {fault}")))
    }

    /// A failure is not remembered, since a file of credentials can be mended.
    fn client(&self, webhooks: &Webhooks) -> Result<&Client, outbound::SetupError> {
        if let Some(client) = self.client.get() {
            return Ok(client);
        }
        let mut endpoint = webhooks.services.endpoint(&self.client_config)?;
        let url = format!("{}?timeout={}s", endpoint.url, self.timeout.as_secs());
        endpoint.url = url.parse().map_err(|_| outbound::SetupError::Url)?;
        (endpoint.timeout, endpoint.max_response_bytes) = (self.timeout, MAX_ANSWER_BYTES);
        let source = if self.phase == Phase::Mutating { &webhooks.mutating } else { &webhooks.validating };
        if let Some(file) = &source.credentials {
            endpoint.identify_by_host(file)?;
        }
        let client = Client::new(endpoint)?;
        Ok(self.client.get_or_init(|| client))
    }
}
