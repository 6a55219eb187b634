//! The parts of the kubelet API's requests and responses.

use std::fmt::Display;
use std::io;
use std::str::FromStr;

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http::header::{CONTENT_TYPE, HeaderValue};
use http::{Response, StatusCode, Uri};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use serde_json::Value;

pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A path's segments. Authorization and routing must both use this, so that they cannot disagree about a path.
pub fn segments(path: &str) -> Vec<&str> {
    path.strip_suffix('/').unwrap_or(path).split('/').skip(1).collect()
}

pub fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Response<Body> {
    typed(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn text(text: impl Into<Bytes>) -> Response<Body> {
    whole("text/plain; charset=utf-8", text)
}

pub fn json(value: &Value) -> Response<Body> {
    whole("application/json", value.to_string())
}

pub fn metrics(page: String) -> Response<Body> {
    whole("text/plain; version=0.0.4; charset=utf-8", page)
}

pub fn streamed_text(chunks: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Response<Body> {
    typed("text/plain", StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync())
}

fn typed(content_type: &'static str, body: Body) -> Response<Body> {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A refusal, which the kubelet API gives as plain text.
#[derive(Debug)]
pub struct Failure(pub StatusCode, pub String);

impl Failure {
    pub fn bad_request(message: String) -> Self {
        Self(StatusCode::BAD_REQUEST, message)
    }

    pub fn not_found(message: String) -> Self {
        Self(StatusCode::NOT_FOUND, message)
    }

    pub fn internal(cause: impl Display) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }

    pub fn into_response(self) -> Response<Body> {
        let mut response = text(self.1);
        *response.status_mut() = self.0;
        response
    }
}

#[derive(Default)]
pub struct Query(Vec<(String, String)>);

impl Query {
    pub fn of(uri: &Uri) -> Self {
        Self(form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect())
    }

    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| &**value)
    }

    pub fn flag(&self, name: &str) -> bool {
        self.all(name).any(|value| value == "1" || value.eq_ignore_ascii_case("true"))
    }

    pub fn parse<T: FromStr>(&self, name: &str) -> Result<Option<T>, Failure> {
        let parse = |value: &str| value.parse().map_err(|_| Failure::bad_request(format!("invalid {name}: {value:?}")));
        self.all(name).next().map(parse).transpose()
    }
}
