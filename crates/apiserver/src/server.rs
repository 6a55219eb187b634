//! The server's handle and the state that all requests share.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use keelson_admission::Chain;
use keelson_auth::UserInfo;
use keelson_auth::token::KeyError;
use keelson_pki::{ClientVerifier, PkiError};
use keelson_primitives::Status;
use keelson_store::Store;
use tokio_util::sync::CancellationToken;

use crate::access::Tokens;
use crate::authorizer::Authorizer;
use crate::registry::Registry;
use crate::services::{Allocator, Collections};
use crate::wire::body::{Body, RequestBody, Response};
use crate::wire::encode;
use crate::wire::media::Encoding;
use crate::write::QuotaTurns;
use crate::{Config, bootstrap, route};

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
    /// Ends watches and streams.
    pub stopping: CancellationToken,
}

/// A running API server. Cheap to clone.
#[derive(Clone)]
pub struct ApiServer(pub(crate) Arc<Shared>);

impl ApiServer {
    /// Serves the objects in `store`, having added those that every cluster has.
    pub async fn start(config: Config, store: Store) -> Result<Self, StartError> {
        let registry = Registry::new(keelson_kinds::resources(), &store);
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
            stopping: CancellationToken::new(),
            registry,
            store,
            config,
        }));
        bootstrap::run(&server).await?;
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
        request: http::Request<RequestBody>,
    ) -> BoxFuture<'static, Response> {
        let server = self.0.clone();
        Box::pin(async move {
            // Shared state changes only through commits, so a panic leaves nothing half done.
            let outcome = AssertUnwindSafe(route::request(&server, user, request)).catch_unwind().await;
            outcome.unwrap_or_else(|_| {
                encode::status(Encoding::Json, &Status::internal("the request hit a bug; see the server's log"))
            })
        })
    }
}
