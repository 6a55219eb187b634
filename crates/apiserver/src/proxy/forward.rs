//! The `proxy` subresource: passes a request on to a pod, service or node, and its answer back.

use std::io;

use bytes::Bytes;
use http::header::{
    ACCEPT_ENCODING, AUTHORIZATION, CONNECTION, CONTENT_ENCODING, CONTENT_LENGTH, HOST, LOCATION, UPGRADE,
};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use keelson_primitives::Status;

use super::destination::Destination;
use super::exchange::{self, Fault};
use super::links::Links;
use crate::call::Call;
use crate::wire::body::{self, Body, Response};
use crate::wire::media;
use crate::wire::target::Verb;
use crate::wire::upgrade::Upgrade;

const HOP_BY_HOP: [&str; 9] = [
    "connection",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// A page is held in memory while its links are rewritten.
const MAX_PAGE_BYTES: usize = 8 << 20;

pub async fn forward(call: &Call<'_>, head: &Parts, body: Body, upgrade: Option<Upgrade>) -> Result<Response, Status> {
    let (prefix, path) =
        split_path(head.uri.path(), !call.target.namespace.is_empty()).ok_or_else(Status::no_such_path)?;
    call.admit_connect(path).await?;
    let destination = Destination::of(call)?;
    if upgrade.is_some() && matches!(destination, Destination::Kubelet(_)) {
        // A WebSocket starts with a GET, but the right to read must not be enough to run a command.
        call.authorize(Verb::Create.as_str()).await?;
    }
    let query = head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
    if path.is_empty() && upgrade.is_none() && matches!(head.method, Method::GET | Method::HEAD) {
        // Relative links work only below a path that ends in a slash.
        let mut redirect = body::whole(StatusCode::MOVED_PERMANENTLY, "text/plain", Bytes::new());
        set(redirect.headers_mut(), LOCATION, &format!("{prefix}/{query}"));
        return Ok(redirect);
    }

    let host = destination.host();
    let exchange = async {
        let url = format!("{}{query}", if path.is_empty() { "/" } else { path });
        let mut request = http::Request::builder().method(&head.method).uri(url).body(body)?;
        *request.headers_mut() = request_headers(head, &host, upgrade.is_some());
        let answer = exchange::send(destination.dial(call).await?, request).await?;
        match (answer.status(), upgrade) {
            (StatusCode::SWITCHING_PROTOCOLS, Some(client)) => {
                let headers = answer.headers().clone();
                Ok(exchange::splice(&call.server.stopping, client, answer, headers))
            }
            (StatusCode::SWITCHING_PROTOCOLS, None) => Err("it switched protocols unasked".into()),
            _ => relay(answer, &Links { prefix, host: &host }, head.method != Method::HEAD).await,
        }
    };
    exchange.await.map_err(|error: Fault| Status::unavailable(format!("error trying to reach service: {error}")))
}

/// Cuts a path, still percent-encoded, after its `proxy` segment.
fn split_path(path: &str, is_namespaced: bool) -> Option<(&str, &str)> {
    let segments = if is_namespaced { 7 } else { 5 };
    let (prefix, rest) = path.split_at(path.match_indices('/').nth(segments).map_or(path.len(), |(at, _)| at));
    (prefix.starts_with("/api/") && prefix.ends_with("/proxy")).then_some((prefix, rest))
}

/// The client's headers, without those that say who it is.
pub fn anonymous_headers(head: &Parts, is_upgrade: bool) -> HeaderMap {
    let mut headers = end_to_end(&head.headers);
    let identifies = |name: &&HeaderName| ["impersonate-", "x-remote-"].iter().any(|it| name.as_str().starts_with(it));
    for name in head.headers.keys().filter(identifies).chain(&[AUTHORIZATION]) {
        headers.remove(name);
    }
    if is_upgrade {
        set(&mut headers, CONNECTION, "Upgrade");
        set(&mut headers, UPGRADE, media::header(&head.headers, UPGRADE));
    }
    let asked_host = head.uri.authority().map_or_else(|| media::header(&head.headers, HOST), |it| it.as_str());
    set(&mut headers, HeaderName::from_static("x-forwarded-host"), asked_host);
    set(&mut headers, HeaderName::from_static("x-forwarded-proto"), "https");
    set(&mut headers, HeaderName::from_static("x-forwarded-uri"), head.uri.path());
    headers
}

fn request_headers(head: &Parts, host: &str, is_upgrade: bool) -> HeaderMap {
    let mut headers = anonymous_headers(head, is_upgrade);
    // Links cannot be rewritten in a compressed page.
    headers.remove(ACCEPT_ENCODING);
    set(&mut headers, HOST, host);
    headers
}

/// `headers` without those that concern one connection only.
pub fn end_to_end(headers: &HeaderMap) -> HeaderMap {
    let mut kept = headers.clone();
    for name in media::header(headers, CONNECTION).split(',').map(str::trim).chain(HOP_BY_HOP) {
        kept.remove(name);
    }
    kept
}

fn set(headers: &mut HeaderMap, name: HeaderName, value: &str) {
    if let Ok(value) = HeaderValue::from_str(value) {
        headers.insert(name, value);
    }
}

async fn relay(answer: http::Response<Incoming>, links: &Links<'_>, has_body: bool) -> Result<Response, Fault> {
    let (head, incoming) = answer.into_parts();
    let mut headers = end_to_end(&head.headers);
    if let Some(location) = links.rewrite(media::header(&headers, LOCATION)) {
        set(&mut headers, LOCATION, &location);
    }
    let is_page = media::content_type(&headers) == "text/html" && !headers.contains_key(CONTENT_ENCODING);
    let mut response = if is_page && has_body && http_body::Body::size_hint(&incoming).lower() <= MAX_PAGE_BYTES as u64
    {
        headers.remove(CONTENT_LENGTH);
        let page = Limited::new(incoming, MAX_PAGE_BYTES).collect().await?.to_bytes();
        Response::new(body::full(links.rewrite_html(&page).into()))
    } else {
        Response::new(incoming.map_err(io::Error::other).boxed_unsync())
    };
    (*response.status_mut(), *response.headers_mut()) = (head.status, headers);
    Ok(response)
}
