//! Audit: who asked for what and how it ended, written to a log or sent to a webhook as a policy chooses.
//!
//! A request that the policy covers gets a [`Record`], which its task can reach from anywhere through the `note_`
//! functions. For any other request those cost one look at a task-local.

mod bodies;
mod event;
mod log_file;
mod policy;
mod queue;
mod record;
mod redact;
mod webhook;

use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use futures_util::future::join_all;
use http::HeaderValue;
use keelson_auth::UserInfo;

use self::event::Asked;
pub use self::log_file::LogSettings;
pub use self::policy::Policy;
use self::queue::Queue;
pub use self::queue::{Delivery, Mode, Throttle};
pub(crate) use self::record::{
    Record, annotate, is_recording, note_body, note_decision, note_impersonation, note_object, note_panic, note_status,
    records_request,
};
pub use self::webhook::WebhookSettings;
use crate::ApiServer;

/// What is audited, and where the events go.
pub struct Settings {
    pub policy: Policy,
    pub log: Option<(LogSettings, Delivery)>,
    pub webhook: Option<(WebhookSettings, Delivery)>,
}

/// The address of the socket that a request came on.
#[derive(Clone, Copy)]
struct Peer(IpAddr);

struct Backends {
    policy: Policy,
    queues: Vec<Queue>,
}

/// Starts the records of one server's requests.
pub(crate) struct Auditor(Option<Arc<Backends>>);

impl Auditor {
    pub fn new(settings: Option<Settings>) -> io::Result<Self> {
        let Some(Settings { policy, log, webhook }) = settings else { return Ok(Self(None)) };
        let mut queues = Vec::new();
        if let Some((settings, delivery)) = log {
            queues.push(Queue::start(log_file::Log::open(settings)?, delivery));
        }
        if let Some((settings, delivery)) = webhook {
            queues.push(Queue::start(settings, delivery));
        }
        Ok(Self(Some(Arc::new(Backends { policy, queues }))))
    }

    pub fn note_peer<B>(&self, request: &mut http::Request<B>, address: IpAddr) {
        if self.0.is_some() {
            request.extensions_mut().insert(Peer(address.to_canonical()));
        }
    }

    /// `None` if the request is not to be audited. `user` is `None` if authentication failed.
    pub fn begin<B>(
        &self,
        id: &HeaderValue,
        user: Option<&UserInfo>,
        request: &mut http::Request<B>,
    ) -> Option<Arc<Record>> {
        let backends = self.0.as_ref()?;
        let asked = Asked::of(request);
        let treatment = backends.policy.treat(user, &asked)?;
        // Components in this process have no socket.
        let peer = request.extensions().get().map_or(Ipv4Addr::LOCALHOST.into(), |Peer(address)| *address);
        let caller = event::Caller::of(id, user, peer, request);
        let record = Arc::new(Record::new(backends.clone(), treatment, asked, caller, request.headers()));
        if request.headers().contains_key(http::header::UPGRADE) {
            request.extensions_mut().insert(record.clone());
        }
        Some(record)
    }
}

impl ApiServer {
    /// Delivers the audit events that are still queued, or gives up within two seconds. For use at a stop.
    pub async fn flush_audit(&self) {
        join_all(self.0.audit.0.iter().flat_map(|backends| &backends.queues).map(Queue::flush)).await;
    }
}
