//! The backend that posts events to a remote service.

use std::time::Duration;

use bytes::Bytes;
use http::StatusCode;

use super::queue::{Backend, Failure};
use crate::outbound::{Backoff, Client, Error};

/// Where events are posted.
pub struct WebhookSettings {
    pub client: Client,
    /// The pause before a failed batch is first sent again.
    pub initial_backoff: Duration,
}

impl Backend for WebhookSettings {
    const NAME: &str = "webhook";

    async fn store(&mut self, events: &[Bytes]) -> Result<(), Failure> {
        let start = br#"{"kind":"EventList","apiVersion":"audit.k8s.io/v1","metadata":{},"items":["#;
        let list = [start, &events.join(&b',')[..], b"]}"].concat();
        match self.client.post_json(list.into(), Backoff::NONE).await {
            // Only the answer was too large.
            Ok(_) | Err(Error::TooLarge(_)) => Ok(()),
            Err(error) => {
                let is_refusal = matches!(error, Error::Status { status, .. }
                    if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS);
                Err(Failure { cause: error.to_string(), retry_after: (!is_refusal).then_some(self.initial_backoff) })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::outbound::testing::{Remote, reply};

    #[tokio::test]
    async fn a_batch_is_one_list_and_only_passing_faults_are_retried() {
        for (code, outcome) in [(200, Ok(())), (503, Err(true)), (400, Err(false)), (307, Err(false))] {
            let remote = Remote::start(move |_| reply(code, "")).await;
            let client = Client::new(remote.endpoint()).unwrap();
            let mut webhook = WebhookSettings { client, initial_backoff: Duration::ZERO };
            let stored = webhook.store(&[r#"{"verb":"get"}"#.into(), r#"{"verb":"list"}"#.into()]).await;
            assert_eq!(stored.map_err(|failure| failure.retry_after.is_some()), outcome, "{code}");
            let list: Value = serde_json::from_slice(remote.requests.lock()[0].body()).unwrap();
            assert_eq!(
                (&list["kind"], &list["items"]),
                (&json!("EventList"), &json!([{"verb": "get"}, {"verb": "list"}]))
            );
        }
    }
}
