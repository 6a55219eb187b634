//! Content negotiation: which encoding and which view of an object a client sends and accepts.

use http::HeaderMap;
use http::header::{ACCEPT, ACCEPT_ENCODING, AsHeaderName, CONTENT_TYPE};
use keelson_primitives::Status;

const SUPPORTED: &str = "application/json, application/yaml, application/vnd.kubernetes.protobuf";

/// How an object is written as bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Encoding {
    #[default]
    Json,
    PrettyJson,
    Yaml,
    Protobuf,
}

impl Encoding {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Json | Self::PrettyJson => "application/json",
            Self::Yaml => "application/yaml",
            Self::Protobuf => "application/vnd.kubernetes.protobuf",
        }
    }

    fn named(media_type: &str) -> Option<Self> {
        [Self::Json, Self::Yaml, Self::Protobuf].into_iter().find(|it| it.media_type().eq_ignore_ascii_case(media_type))
    }

    /// The encoding of a request's body.
    pub fn of_body(headers: &HeaderMap) -> Result<Self, Status> {
        match content_type(headers) {
            "" => Ok(Self::Json),
            given => Self::named(given).ok_or_else(|| unsupported_media_type(SUPPORTED)),
        }
    }
}

/// What is shown of an object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum View {
    #[default]
    Object,
    Table,
    Metadata,
    MetadataList,
}

/// The representation that a client gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    pub encoding: Encoding,
    pub view: View,
    /// The view was asked for in `meta.k8s.io/v1beta1`, which has the same shape as `v1`.
    pub is_beta: bool,
}

impl Accepted {
    /// The client's most preferred representation among those that exist.
    pub fn negotiate(headers: &HeaderMap) -> Result<Self, Status> {
        Self::negotiate_among(headers, |_| true)
    }

    /// The same, for an endpoint that lacks some.
    pub fn negotiate_among(headers: &HeaderMap, exists: impl Fn(&Self) -> bool) -> Result<Self, Status> {
        let accept = header(headers, ACCEPT);
        if accept.trim().is_empty() {
            return Ok(Self::default());
        }
        let ranges = MediaRange::preferred(accept);
        ranges.iter().filter_map(Self::within).find(exists).ok_or_else(|| {
            let known_encoding = ranges.iter().any(|range| range.encoding().is_some());
            let status = Status::from_code(406, format!("only the following media types are accepted: {SUPPORTED}"));
            if known_encoding { status } else { status.about("", "") }
        })
    }

    /// The `apiVersion` of a table or of partial metadata.
    pub fn meta_version(self) -> &'static str {
        if self.is_beta { "meta.k8s.io/v1beta1" } else { "meta.k8s.io/v1" }
    }

    /// The same, but indented if it is JSON.
    pub fn pretty(self) -> Self {
        if self.encoding == Encoding::Json { Self { encoding: Encoding::PrettyJson, ..self } } else { self }
    }

    fn within(range: &MediaRange<'_>) -> Option<Self> {
        let encoding = range.encoding()?;
        let view = match range.conversion() {
            ("", "", "") => View::Object,
            ("meta.k8s.io", "v1" | "v1beta1", "Table") if encoding != Encoding::Protobuf => View::Table,
            ("meta.k8s.io", "v1" | "v1beta1", "PartialObjectMetadata") => View::Metadata,
            ("meta.k8s.io", "v1" | "v1beta1", "PartialObjectMetadataList") => View::MetadataList,
            _ => return None,
        };
        Some(Self { encoding, view, is_beta: range.conversion().1 == "v1beta1" })
    }
}

/// One entry of an `Accept` header.
pub struct MediaRange<'a> {
    media_type: &'a str,
    parameters: &'a str,
}

impl<'a> MediaRange<'a> {
    /// The entries of `accept`, by falling quality and with wildcards after exact types.
    pub fn preferred(accept: &'a str) -> Vec<Self> {
        let parse = |entry: &'a str| {
            let (media_type, parameters) = entry.split_once(';').unwrap_or((entry, ""));
            Self { media_type: media_type.trim(), parameters }
        };
        let mut ranges: Vec<_> = accept.split(',').map(parse).collect();
        let quality = |range: &Self| range.parameter("q").parse().unwrap_or(1.0_f32);
        let wildcards = |range: &Self| range.media_type.matches('*').count();
        ranges.sort_by(|a, b| quality(b).total_cmp(&quality(a)).then(wildcards(a).cmp(&wildcards(b))));
        ranges
    }

    fn parameter(&self, name: &str) -> &'a str {
        let mut pairs = self.parameters.split(';').filter_map(|pair| pair.split_once('='));
        pairs.find(|(key, _)| key.trim() == name).map_or("", |(_, value)| value.trim())
    }

    pub fn encoding(&self) -> Option<Encoding> {
        match self.media_type {
            "*/*" | "application/*" | "*" => Some(Encoding::Json),
            exact => Encoding::named(exact),
        }
    }

    /// The group, version and kind that the client wants the object converted to.
    pub fn conversion(&self) -> (&'a str, &'a str, &'a str) {
        (self.parameter("g"), self.parameter("v"), self.parameter("as"))
    }
}

/// 415, listing the media types that would have worked.
pub fn unsupported_media_type(supported: &str) -> Status {
    let problem = "the body of the request was in an unknown format";
    Status::from_code(415, format!("{problem} - accepted media types include: {supported}"))
}

/// A header's first value; empty if it is absent or not text.
pub fn header(headers: &HeaderMap, name: impl AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// The `Content-Type` without its parameters.
pub fn content_type(headers: &HeaderMap) -> &str {
    header(headers, CONTENT_TYPE).split(';').next().unwrap_or_default().trim()
}

pub fn accepts_gzip(headers: &HeaderMap) -> bool {
    header(headers, ACCEPT_ENCODING).split(',').any(|coding| coding.trim() == "gzip")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_best_existing_representation_wins() {
        use Encoding::{Json, Protobuf, Yaml};
        let table = ";as=Table;v=v1;g=meta.k8s.io";
        let protobuf = Protobuf.media_type();
        #[rustfmt::skip]
        let cases = [
            ("*/*".to_owned(),                                    Some((Json, View::Object))),
            ("*/*, application/yaml".to_owned(),                  Some((Yaml, View::Object))),
            (format!("application/json;q=0.5, {protobuf}"),       Some((Protobuf, View::Object))),
            (format!("{protobuf}{table},application/json{table}"), Some((Json, View::Table))),
            ("application/json;as=Other;v=v1;g=a.b".to_owned(),   None),
            ("text/html".to_owned(),                              None),
        ];
        for (accept, expected) in cases {
            let headers = HeaderMap::from_iter([(ACCEPT, accept.parse().unwrap())]);
            assert_eq!(Accepted::negotiate(&headers).ok().map(|it| (it.encoding, it.view)), expected, "{accept}");
        }
    }
}
