//! Takes the bearer token out of a request.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use http::{HeaderMap, HeaderValue};

/// Browsers cannot set headers on a WebSocket, so they pass their token as a subprotocol.
const WEBSOCKET_BEARER: &[u8] = b"base64url.bearer.authorization.k8s.io.";

#[cfg_attr(test, derive(Debug, PartialEq))]
pub enum Bearer {
    Absent,
    /// There is a credential, but it is no token.
    Unreadable,
    Token(String),
}

impl Bearer {
    pub fn take(headers: &mut HeaderMap) -> Self {
        let in_protocols = take_protocol(headers)
            .map(|encoded| BASE64_URL_SAFE_NO_PAD.decode(encoded).ok().and_then(|token| String::from_utf8(token).ok()));
        let in_header = headers.remove(AUTHORIZATION).map(|header| {
            let (scheme, token) = header.to_str().ok()?.trim().split_once(' ')?;
            scheme.eq_ignore_ascii_case("bearer").then(|| token.to_owned())
        });
        if in_header.is_none() && in_protocols.is_none() {
            return Self::Absent;
        }
        let token = in_header.flatten().or(in_protocols.flatten());
        token.filter(|token| !token.is_empty()).map_or(Self::Unreadable, Self::Token)
    }
}

fn take_protocol(headers: &mut HeaderMap) -> Option<Vec<u8>> {
    let lists = headers.get_all(SEC_WEBSOCKET_PROTOCOL).iter();
    let protocols = lists.flat_map(|list| list.as_bytes().split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    let (bearers, others): (Vec<_>, Vec<_>) = protocols.partition(|protocol| protocol.starts_with(WEBSOCKET_BEARER));
    let encoded = bearers.first()?[WEBSOCKET_BEARER.len()..].to_vec();
    match HeaderValue::from_bytes(&others.join(&b',')) {
        Ok(others) if !others.is_empty() => headers.insert(SEC_WEBSOCKET_PROTOCOL, others),
        _ => headers.remove(SEC_WEBSOCKET_PROTOCOL),
    };
    Some(encoded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_credential_is_taken_out_of_the_headers() {
        let offer = |token| format!("base64url.bearer.authorization.k8s.io.{token}, v5.channel.k8s.io");
        let cases = [
            (Some("bEARER one"), offer("dHdv"), Bearer::Token("one".into())),
            (None, offer("dHdv"), Bearer::Token("two".into())),
            (None, offer("?"), Bearer::Unreadable),
            (Some("Basic YTpi"), "v5.channel.k8s.io".into(), Bearer::Unreadable),
            (Some("Bearer "), "v5.channel.k8s.io".into(), Bearer::Unreadable),
            (None, "v5.channel.k8s.io".into(), Bearer::Absent),
        ];
        for (authorization, protocols, expected) in cases {
            let mut headers = HeaderMap::new();
            headers.extend(authorization.map(|value| (AUTHORIZATION, HeaderValue::from_static(value))));
            headers.insert(SEC_WEBSOCKET_PROTOCOL, protocols.parse().unwrap());
            assert_eq!(Bearer::take(&mut headers), expected);
            assert_eq!(headers.values().collect::<Vec<_>>(), ["v5.channel.k8s.io"]);
        }
    }
}
