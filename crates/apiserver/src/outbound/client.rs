//! Sends requests over a pool of connections, within a time and a size.

use std::error::Error as StdError;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use bytes::Bytes;
use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, UPGRADE, USER_AGENT};
use http::{HeaderValue, Request, Response, StatusCode};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper_util::client::legacy;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::connector::Connector;
use super::{Backoff, Endpoint, Place, SetupError};
use crate::wire::body::{self, Body};

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const IDLE_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_IDLE_PER_HOST: usize = 25;
const MAX_POOLS: usize = 32;
/// Every request shares one HTTP/2 connection, so one that has gone silent must be noticed.
const PING_AFTER: Duration = Duration::from_secs(15);

/// Why a call failed. It never quotes a body or a credential.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Failed(String),

    /// The connection broke, and another may well work.
    #[error("{0}")]
    Interrupted(String),

    #[error("no answer within {0:?}")]
    Timeout(Duration),

    #[error("the answer is larger than {0} bytes")]
    TooLarge(usize),

    #[error("the server answered {status}{}", if status.is_redirection() { ", and no redirect is followed" } else { "" })]
    Status { status: StatusCode, retry_after: Option<Duration> },
}

impl Error {
    fn of_transport(error: &(dyn StdError + 'static)) -> Self {
        let chain = || iter::successors(Some(error), |&error| error.source());
        let is_interruption = |cause: &(dyn StdError + 'static)| {
            let kind = cause.downcast_ref::<io::Error>().map(io::Error::kind);
            matches!(kind, Some(io::ErrorKind::ConnectionReset | io::ErrorKind::BrokenPipe))
                || cause.downcast_ref::<hyper::Error>().is_some_and(|it| it.is_incomplete_message() || it.is_canceled())
        };
        let causes = chain().filter(|cause| !cause.is::<legacy::Error>() || cause.source().is_none());
        let message = causes.map(ToString::to_string).collect::<Vec<_>>().join(": ");
        if chain().any(is_interruption) { Self::Interrupted(message) } else { Self::Failed(message) }
    }
}

/// Calls one [`Endpoint`]. Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    endpoint: Endpoint,
    connector: Connector,
    /// One for each place, so that no request reuses a connection to an endpoint that has left its Service. The one
    /// used last comes last.
    pools: Mutex<Vec<(Option<Place>, Pool)>>,
}

type Pool = legacy::Client<Connector, Body>;

fn new_pool(connector: Connector) -> Pool {
    legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(IDLE_TIMEOUT)
        .pool_max_idle_per_host(MAX_IDLE_PER_HOST)
        .http2_keep_alive_interval(PING_AFTER)
        .build(connector)
}

impl Client {
    /// Dials nothing until the first request.
    pub fn new(endpoint: Endpoint) -> Result<Self, SetupError> {
        Ok(Self(Arc::new(Inner { connector: Connector::new(&endpoint)?, endpoint, pools: Mutex::default() })))
    }

    pub fn url(&self) -> &http::Uri {
        &self.0.endpoint.url
    }

    /// Posts to the endpoint's URL, and returns the body of a successful answer.
    pub async fn post_json(&self, body: Bytes, backoff: Backoff) -> Result<Bytes, Error> {
        let mut attempt = 1;
        loop {
            let request = Request::post(&self.0.endpoint.url).header(CONTENT_TYPE, JSON).header(ACCEPT, JSON);
            let error = match self.successful(request.body(body.clone())).await {
                Ok(answer) => return Ok(answer),
                Err(error) => error,
            };
            let Some(pause) = backoff.pause(attempt, &error, fastrand::f64()) else { return Err(error) };
            tokio::time::sleep(pause).await;
            attempt += 1;
        }
    }

    /// The body of a successful answer from `url`, which may be on another host than the endpoint.
    pub async fn get(&self, url: &str, bearer: Option<&str>) -> Result<Bytes, Error> {
        let mut request = Request::get(url);
        if let Some(token) = bearer {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        self.successful(request.body(Bytes::new())).await
    }

    /// Sends `request` once, to its own absolute URL. Any status is an answer, a redirect too.
    pub async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let timeout = self.0.endpoint.timeout;
        // Boxed, or it would swell the future of every request that might call out.
        Box::pin(tokio::time::timeout(timeout, self.exchange(request))).await.map_err(|_| Error::Timeout(timeout))?
    }

    async fn successful(&self, request: http::Result<Request<Bytes>>) -> Result<Bytes, Error> {
        let answer = self.send(request.map_err(|error| Error::Failed(error.to_string()))?).await?;
        if answer.status().is_success() {
            return Ok(answer.into_body());
        }
        let seconds = answer.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Error::Status { status: answer.status(), retry_after: seconds.map(Duration::from_secs) })
    }

    /// Sends `request` once, to its own absolute URL, with no limit on time or size beyond that on dialling.
    ///
    /// One with an `Upgrade` header gets an HTTP/1.1 connection of its own, which `hyper::upgrade::on` takes over.
    pub async fn stream(&self, mut request: Request<Body>) -> Result<Response<Incoming>, Error> {
        let Inner { endpoint, connector, .. } = &*self.0;
        let place = endpoint.locate.as_ref().map(|locate| locate()).transpose();
        let place = place.map_err(|error| Error::Failed(error.to_string()))?;
        let pool = match request.headers().contains_key(UPGRADE) {
            true => new_pool(connector.bound_to(place).without_http2()),
            false => self.pool(place),
        };
        // The connection decides the version, whichever a relayed request came in.
        *request.version_mut() = http::Version::HTTP_11;
        if let Some(credential) = &endpoint.credential
            && request.uri().scheme_str() == Some("https")
            && request.uri().authority() == endpoint.url.authority()
        {
            let header = credential.header().await.map_err(Error::Failed)?;
            request.headers_mut().insert(AUTHORIZATION, header);
        }
        pool.request(request).await.map_err(|error| Error::of_transport(&error))
    }

    fn pool(&self, place: Option<Place>) -> Pool {
        let mut pools = self.0.pools.lock();
        let pool = match pools.iter().position(|(known, _)| *known == place) {
            Some(index) => pools.remove(index).1,
            None => new_pool(self.0.connector.bound_to(place.clone())),
        };
        if pools.len() >= MAX_POOLS {
            pools.remove(0);
        }
        pools.push((place, pool.clone()));
        pool
    }

    async fn exchange(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, Error> {
        let endpoint = &self.0.endpoint;
        request.headers_mut().entry(USER_AGENT).or_insert(HeaderValue::from_static("keelson-apiserver"));
        let (head, body) = self.stream(request.map(body::full)).await?.into_parts();
        match Limited::new(body, endpoint.max_response_bytes).collect().await {
            Ok(body) => Ok(Response::from_parts(head, body.to_bytes())),
            Err(error) if error.is::<LengthLimitError>() => Err(Error::TooLarge(endpoint.max_response_bytes)),
            Err(error) => Err(Error::of_transport(&*error)),
        }
    }
}
