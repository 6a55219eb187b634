//! An external signer of service-account tokens, version 1. Texts are segments of a token, in URL-safe base64.

use prost::Message;

methods! {
    "v1.ExternalJWTSigner";
    SIGN = Sign(SignRequest) -> SignResponse;
    FETCH_KEYS = FetchKeys(()) -> FetchKeysResponse;
    METADATA = Metadata(()) -> MetadataResponse;
}

#[derive(Clone, PartialEq, Message)]
pub struct SignRequest {
    #[prost(string, tag = "1")]
    pub claims: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct SignResponse {
    #[prost(string, tag = "1")]
    pub header: String,
    #[prost(string, tag = "2")]
    pub signature: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct FetchKeysResponse {
    #[prost(message, repeated, tag = "1")]
    pub keys: Vec<Key>,
    #[prost(int64, tag = "3")]
    pub refresh_hint_seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Key {
    #[prost(string, tag = "1")]
    pub key_id: String,
    /// A DER SubjectPublicKeyInfo.
    #[prost(bytes = "vec", tag = "2")]
    pub key: Vec<u8>,
    #[prost(bool, tag = "3")]
    pub exclude_from_oidc_discovery: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct MetadataResponse {
    #[prost(int64, tag = "1")]
    pub max_token_expiration_seconds: i64,
}
