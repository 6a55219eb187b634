//! Mutating and validating admission webhooks.
//!
//! `configurations` knows which there are, `hook` matches and calls one, `review` is the protocol, and `dispatch` runs
//! them all over a request.

mod configurations;
mod dispatch;
mod hook;
mod metrics;
mod review;

use keelson_admission::Settings;

use self::configurations::Source;
pub use self::dispatch::{mutate, validate};
use self::metrics::Metrics;
use crate::outbound::Services;
use crate::registry::Registry;
use crate::server::Shared;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Mutating,
    Validating,
}

pub struct Webhooks {
    mutating: Source,
    validating: Source,
    services: Services,
    pub metrics: Metrics,
}

impl Webhooks {
    pub fn new(registry: &Registry, settings: &Settings) -> Self {
        let [mutating, validating] = [Phase::Mutating, Phase::Validating].map(|it| Source::new(it, registry, settings));
        Self { mutating, validating, services: Services::new(registry), metrics: Metrics::default() }
    }
}

/// Whether no request can need a webhook.
pub fn is_idle(server: &Shared) -> bool {
    server.webhooks.mutating.is_empty() && server.webhooks.validating.is_empty()
}
