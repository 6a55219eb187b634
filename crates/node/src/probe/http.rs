//! Probes over HTTP, HTTPS and gRPC. Each opens a connection of its own.

use std::error::Error;

use bytes::Bytes;
use http::header::{ACCEPT, CONNECTION, CONTENT_TYPE, HOST, HeaderName, HeaderValue, LOCATION, TE, USER_AGENT};
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_util::task::AbortOnDropHandle;

use crate::context::Connection;
use crate::pod::spec::{HttpGet, NameValue};

type Fault = Box<dyn Error + Send + Sync>;

/// How the message starts when a server answered, but not with success.
pub const BAD_STATUS: &str = "HTTP probe failed with statuscode";
const AGENT: HeaderValue = HeaderValue::from_static("kube-probe/1.36");
const MAX_REDIRECTS: usize = 10;
const MAX_BODY_BYTES: usize = 10 << 10;

/// Passes on a status from 200 to 399, following redirects that stay on the host. `authority` is `HOST:PORT`.
pub async fn get(action: &HttpGet, authority: &str) -> Result<(), String> {
    let scheme = if action.scheme == "HTTPS" { "https" } else { "http" };
    let mut url = format!("{scheme}://{authority}/{}", action.path.trim_start_matches('/').replace(' ', "%20"));
    for _ in 0..MAX_REDIRECTS {
        let uri: Uri = url.parse().map_err(|error| format!("invalid URL {url:?}: {error}"))?;
        let response = fetch(&uri, &action.http_headers).await.map_err(|error| format!("Get {url:?}: {error}"))?;
        let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
        match (response.status().as_u16(), location.and_then(|location| redirect(&uri, location))) {
            (301..=303 | 307 | 308, Some(next)) => url = next,
            (200..400, _) => return Ok(()),
            (code, _) => return Err(format!("{BAD_STATUS}: {code}")),
        }
    }
    Err(format!("Get {url:?}: stopped after {MAX_REDIRECTS} redirects"))
}

/// Old nodes called every hook over plain HTTP, so one that says HTTPS gets that too if its server speaks nothing else.
pub async fn call_hook(action: &HttpGet, authority: &str) -> Result<(), String> {
    match get(action, authority).await {
        Err(cause) if action.scheme == "HTTPS" && cause.contains("InvalidContentType") => {
            let mut plain = HttpGet { scheme: String::new(), ..action.clone() };
            plain.http_headers.retain(|header| !header.name.eq_ignore_ascii_case("authorization"));
            get(&plain, authority).await
        }
        result => result,
    }
}

/// Where `location` leads from `base`, unless that is another host.
fn redirect(base: &Uri, location: &str) -> Option<String> {
    let (scheme, authority) = (base.scheme_str()?, base.authority()?);
    let url = match location {
        _ if location.starts_with("http://") || location.starts_with("https://") => location.to_owned(),
        _ if location.starts_with("//") => format!("{scheme}:{location}"),
        _ if location.starts_with('/') => format!("{scheme}://{authority}{location}"),
        _ => format!("{scheme}://{authority}{}/{location}", base.path().rsplit_once('/')?.0),
    };
    (url.parse::<Uri>().ok()?.host() == base.host()).then_some(url)
}

async fn fetch(uri: &Uri, own_headers: &[NameValue]) -> Result<Response<()>, Fault> {
    let (authority, secure) = (uri.authority().ok_or("no host")?, uri.scheme_str() == Some("https"));
    let mut request =
        Request::get(uri.path_and_query().map_or("/", |path| path.as_str())).body(Empty::<Bytes>::new())?;
    let headers = request.headers_mut();
    for header in own_headers {
        headers.append(HeaderName::try_from(&header.name)?, header.value.parse()?);
    }
    let defaults = [
        (HOST, authority.as_str().parse()?),
        (USER_AGENT, AGENT),
        (ACCEPT, "*/*".parse()?),
        (CONNECTION, "close".parse()?),
    ];
    for (name, value) in defaults {
        // An empty value asks for a default header to be left out.
        if headers.entry(&name).or_insert(value).is_empty() {
            headers.remove(name);
        }
    }
    let host = authority.host().trim_matches(['[', ']']);
    let socket = TcpStream::connect((host, authority.port_u16().unwrap_or(if secure { 443 } else { 80 }))).await?;
    let io: Box<dyn Connection> = match secure {
        true => Box::new(
            TlsConnector::from(keelson_pki::unverified_client_config()?)
                .connect(host.to_owned().try_into()?, socket)
                .await?,
        ),
        false => Box::new(socket),
    };
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(io)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let (head, body) = sender.send_request(request).await?.into_parts();
    // Only the status decides, but a server that is cut off mid-answer logs an error.
    let _ = read(body).await;
    Ok(Response::from_parts(head, ()))
}

async fn read(body: Incoming) -> Result<Bytes, Fault> {
    Ok(Limited::new(body, MAX_BODY_BYTES).collect().await?.to_bytes())
}

/// Passes if the standard gRPC health service calls `service` serving.
pub async fn check_grpc(authority: &str, service: &str) -> Result<(), String> {
    // A frame is a flag and a length. Both messages have one field, number 1: the service, and its status.
    const SERVING: &[u8] = &[0, 0, 0, 0, 2, 0x08, 1];
    let mut message = vec![0x0a];
    let mut length = service.len();
    while length >= 0x80 {
        message.push(length as u8 | 0x80);
        length >>= 7;
    }
    message.push(length as u8);
    message.extend(service.as_bytes());
    let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
    let call = async {
        let request = Request::post(format!("http://{authority}/grpc.health.v1.Health/Check"));
        let request = request.header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").header(USER_AGENT, AGENT);
        let io = TokioIo::new(TcpStream::connect(authority).await?);
        let (mut sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), io).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        read(sender.send_request(request.body(Full::new(Bytes::from(frame)))?).await?.into_body()).await
    };
    match call.await {
        Ok(answer) if answer == SERVING => Ok(()),
        Ok(_) => Err(format!("service unhealthy (the health check of {service:?} did not answer SERVING)")),
        Err(error) => Err(format!("failed to connect service {authority:?}: {error}")),
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn the_final_status_decides() {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let authority = listener.local_addr().unwrap().to_string();
        let service = hyper::service::service_fn(|request: Request<Incoming>| async move {
            let (status, location) = match request.uri().path() {
                "/ok" if request.headers()["x-key"] == "1" => (200, ""),
                "/moved/on" => (302, "broken"),
                "/away" => (302, "http://elsewhere.invalid/"),
                "/loop" => (302, "/loop"),
                _ => (500, ""),
            };
            Ok::<_, Infallible>(
                Response::builder().status(status).header(LOCATION, location).body(Empty::<Bytes>::new()).unwrap(),
            )
        });
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(
                    hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service),
                );
            }
        });
        for (path, failure) in [("ok", ""), ("/away", ""), ("/moved/on", "statuscode: 500"), ("/loop", "10 redirects")]
        {
            let action = json!({"port": 1, "path": path, "httpHeaders": [{"name": "X-Key", "value": "1"}]});
            let found = get(&serde_json::from_value(action).unwrap(), &authority).await.err().unwrap_or_default();
            assert!(found.ends_with(failure) && found.is_empty() == failure.is_empty(), "{path}: {found}");
        }
        let action = json!({"scheme": "HTTPS", "port": 1, "path": "/away"});
        let action = serde_json::from_value(action).unwrap();
        assert!(get(&action, &authority).await.is_err(), "a probe does not fall back");
        assert_eq!(call_hook(&action, &authority).await, Ok(()));
    }
}
