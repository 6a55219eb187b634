//! The server's handle and the state that all requests share.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::CACHE_CONTROL;
use http::{HeaderName, HeaderValue, Uri};
use keelson_admission::Chain;
use keelson_auth::UserInfo;
use keelson_auth::token::KeyError;
use keelson_pki::{ClientVerifier, PkiError};
use keelson_primitives::Status;
use keelson_store::Store;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;

use crate::access::Tokens;
use crate::authorizer::Authorizer;
use crate::metrics::Requests;
use crate::registry::Registry;
use crate::services::{Allocator, Collections};
use crate::usage::Readings;
use crate::wire::body::{Body, RequestBody, Response};
use crate::wire::encode;
use crate::wire::media::Encoding;
use crate::wire::query::Query;
use crate::write::QuotaTurns;
use crate::{Config, Options, bootstrap, event_expiry, route};

const AUDIT_ID: HeaderName = HeaderName::from_static("audit-id");
/// The longest that a request may take, unless it is a watch or a stream.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

/// Why the server could not start.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// The authority for client certificates is unusable.
    #[error("cannot read the authority for client certificates")]
    Authority(#[from] PkiError),

    /// The key for service-account tokens is unusable.
    #[error(transparent)]
    TokenKey(#[from] KeyError),

    /// The service ranges cannot work.
    #[error("there must be one service range, or one of each IP family, and each must hold at least four addresses")]
    ServiceRanges,

    /// Existing Services have their addresses from other ranges.
    #[error("this cluster was created with the service range {stored}; start it with that range, or reset it")]
    ServiceRangeChanged { stored: String },

    /// One of the objects that every cluster has could not be stored.
    #[error("cannot write {object}")]
    Bootstrap { object: String, source: Status },
}

pub struct Shared {
    pub config: Config,
    pub store: Store,
    pub registry: Registry,
    pub client_verifier: ClientVerifier,
    pub tokens: Tokens,
    pub authorizer: Authorizer,
    pub admission: Chain,
    pub quota_turns: QuotaTurns,
    pub services: Allocator,
    pub requests: Requests,
    pub usage: Readings,
    /// The components of the control plane that run in this process.
    pub local_components: parking_lot::Mutex<Vec<&'static str>>,
    pub other_metrics: parking_lot::Mutex<Vec<fn(&mut keelson_metrics::Page)>>,
    /// Ends watches and streams.
    pub stopping: CancellationToken,
}

/// A running API server. Cheap to clone.
#[derive(Clone)]
pub struct ApiServer(pub(crate) Arc<Shared>);

impl ApiServer {
    /// Serves the objects in `store`, having added those that every cluster has.
    pub async fn start(config: Config, store: Store) -> Result<Self, StartError> {
        Self::start_with(config, Options::default(), store).await
    }

    /// As [`start`](Self::start), with options.
    pub async fn start_with(config: Config, options: Options, store: Store) -> Result<Self, StartError> {
        let mut resources = keelson_kinds::served(&config.feature_gates);
        if options.resource_metrics {
            resources.extend(keelson_kinds::RESOURCE_METRICS);
        }
        let registry = Registry::new(&resources, &store);
        let collections = Collections {
            services: &registry.builtin("services").collection,
            addresses: &registry.builtin("ipaddresses.networking.k8s.io").collection,
            ranges: &registry.builtin("servicecidrs.networking.k8s.io").collection,
        };
        let server = Self(Arc::new(Shared {
            client_verifier: ClientVerifier::new(&config.client_ca_pem)?,
            tokens: Tokens::new(&config, &registry)?,
            authorizer: Authorizer::new(&registry),
            admission: Chain::new(&config.feature_gates),
            quota_turns: QuotaTurns::default(),
            services: Allocator::new(config.service_ranges.clone(), config.node_port_range.clone(), &collections),
            requests: Requests::default(),
            usage: Readings::default(),
            local_components: parking_lot::Mutex::default(),
            other_metrics: parking_lot::Mutex::default(),
            stopping: CancellationToken::new(),
            registry,
            store,
            config,
        }));
        bootstrap::run(&server).await?;
        let events = server.0.registry.builtin("events").collection.clone();
        let expiry = event_expiry::run(server.0.store.clone(), events, event_expiry::LIFETIME);
        tokio::spawn(server.0.stopping.clone().run_until_cancelled_owned(expiry));
        Ok(server)
    }

    /// Answers a request from inside the process, as if `user` had sent it. Each chunk of a watch is whole events.
    pub fn call(
        &self,
        user: UserInfo,
        request: http::Request<Bytes>,
    ) -> impl Future<Output = http::Response<Body>> + Send + Unpin + use<> {
        self.respond(Some(user), request.map(RequestBody::InMemory))
    }

    pub(crate) fn respond(
        &self,
        user: Option<UserInfo>,
        mut request: http::Request<RequestBody>,
    ) -> BoxFuture<'static, Response> {
        let server = self.0.clone();
        Box::pin(async move {
            let measurement = server.requests.begin(&server.registry, &request, user.is_some());
            if request.headers().contains_key(http::header::UPGRADE) {
                request.extensions_mut().insert(measurement.clone());
            }
            let audit_id = request.headers().get(AUDIT_ID).filter(|id| !id.is_empty()).cloned();
            let outcome = answer(&server, user, request, measurement.is_long_running()).await;
            let mut response = outcome.unwrap_or_else(|status| encode::status(Encoding::Json, &status));
            let headers = response.headers_mut();
            headers.entry(CACHE_CONTROL).or_insert(HeaderValue::from_static("no-cache, private"));
            headers.extend(audit_id.or_else(|| Uuid::new_v4().to_string().try_into().ok()).map(|id| (AUDIT_ID, id)));
            measurement.follow(response)
        })
    }
}

/// Routes a request, and answers for it if it panics or takes too long.
async fn answer(
    server: &Shared,
    user: Option<UserInfo>,
    request: http::Request<RequestBody>,
    is_long_running: bool,
) -> Result<Response, Status> {
    let patience = if is_long_running { None } else { Some(patience(request.uri())?) };
    // Shared state changes only through commits, so a panic or a timeout leaves nothing half done.
    let routed = std::pin::pin!(AssertUnwindSafe(route::request(server, user, request)).catch_unwind());
    let outcome = match patience {
        None => routed.await,
        Some(patience) => tokio::time::timeout(patience, routed)
            .await
            .map_err(|_| Status::timeout("request did not complete within the allotted timeout"))?,
    };
    outcome.map_err(|_| Status::internal("the request hit a bug; see the server's log"))
}

/// How long a request may take. A positive `timeout` parameter can shorten that, but not extend it.
fn patience(url: &Uri) -> Result<Duration, Status> {
    let query = Query::parse(url.query().filter(|query| query.contains("timeout=")).unwrap_or_default());
    let Some(text) = query.get("timeout").filter(|text| !text.is_empty()) else { return Ok(REQUEST_DEADLINE) };
    let nanos = keelson_schema::parse_duration(text).ok_or_else(|| {
        Status::bad_request(format!("invalid timeout specified in the request URL - time: invalid duration {text:?}"))
    })?;
    Ok(if nanos > 0 { Duration::from_nanos(nanos.unsigned_abs()).min(REQUEST_DEADLINE) } else { REQUEST_DEADLINE })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_gets_a_minute_at_most() {
        for (query, seconds) in [("", 60), ("timeout=", 60), ("timeout=0s", 60), ("timeout=5s", 5), ("timeout=1h", 60)]
        {
            let url = format!("/api?{query}").parse().unwrap();
            assert_eq!(patience(&url).unwrap(), Duration::from_secs(seconds), "{query}");
        }
    }
}
