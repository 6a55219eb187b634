//! Tokens from an external signer, which is a mock on a socket in the test's folder.

use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;

use aws_lc_rs::encoding::{AsDer, PublicKeyX509Der};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD as BASE64, Engine};
use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use keelson_apiserver::authn::Settings;
use keelson_apiserver::{ApiServer, Options, StartError, UserInfo};
use keelson_plugins::jwt_signer::{FetchKeysResponse, Key, MetadataResponse, SignRequest, SignResponse};
use keelson_primitives::JsonExt;
use keelson_store::Store;
use parking_lot::Mutex;
use prost::Message;
use serde_json::{Value, json};
use tokio::net::UnixListener;

use crate::support::config;

const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

/// A signer with one key.
struct Signer {
    pair: EcdsaKeyPair,
    id: &'static str,
    header: Value,
    is_excluded: bool,
}

impl Signer {
    fn new(id: &'static str) -> Self {
        let pair = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        Self { pair, id, header: json!({"alg": "ES256", "kid": id, "typ": "JWT"}), is_excluded: false }
    }

    fn answer(&self, method: &str, request: &[u8]) -> Vec<u8> {
        match method.strip_prefix("/v1.ExternalJWTSigner/").unwrap() {
            "Metadata" => MetadataResponse { max_token_expiration_seconds: 7200 }.encode_to_vec(),
            "FetchKeys" => {
                let der: PublicKeyX509Der<'_> = self.pair.public_key().as_der().unwrap();
                let (key_id, key) = (self.id.to_owned(), der.as_ref().to_vec());
                let keys = vec![Key { key_id, key, exclude_from_oidc_discovery: self.is_excluded }];
                FetchKeysResponse { keys, refresh_hint_seconds: 900 }.encode_to_vec()
            }
            _ => {
                let header = BASE64.encode(self.header.to_string());
                let signed = format!("{header}.{}", SignRequest::decode(request).unwrap().claims);
                let signature = BASE64.encode(self.pair.sign(&SystemRandom::new(), signed.as_bytes()).unwrap());
                SignResponse { header, signature }.encode_to_vec()
            }
        }
    }

    fn serve(self, socket: &Path) -> Arc<Mutex<Self>> {
        let (listener, signer) = (UnixListener::bind(socket).unwrap(), Arc::new(Mutex::new(self)));
        let shared = signer.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let signer = shared.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect().await.unwrap().to_bytes();
                let message = signer.lock().answer(head.uri.path(), &body[5..]);
                let frame = [&[0][..], &u32::try_from(message.len()).unwrap().to_be_bytes(), &message].concat();
                let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
                let body = Full::new(Bytes::from(frame)).with_trailers(std::future::ready(Some(Ok(trailers))));
                Ok::<_, Infallible>(Response::builder().header("content-type", "application/grpc").body(body).unwrap())
            }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let builder = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        signer
    }
}

async fn start(socket: &Path, store: &Store) -> Result<ApiServer, StartError> {
    let authentication = Settings { signing_endpoint: Some(socket.to_owned()), ..Settings::default() };
    let server =
        ApiServer::start_with(config(), Options { authentication, ..Options::default() }, store.clone()).await?;
    call(&server, "POST", ACCOUNTS, json!({"metadata": {"name": "bot"}})).await;
    Ok(server)
}

async fn call(server: &ApiServer, method: &str, path: &str, body: Value) -> Value {
    let request = Request::builder().method(method).uri(path).body(body.to_string().into()).unwrap();
    let response = server.call(UserInfo::new("admin", &["system:masters"]), request).await;
    serde_json::from_slice(&response.into_body().collect().await.unwrap().to_bytes()).unwrap()
}

async fn issue(server: &ApiServer) -> Value {
    call(server, "POST", &format!("{ACCOUNTS}/bot/token"), json!({"spec": {"expirationSeconds": 9000}})).await
}

async fn accepts(server: &ApiServer, issued: &Value) -> bool {
    let review = json!({"spec": {"token": issued.at("status.token")}});
    call(server, "POST", "/apis/authentication.k8s.io/v1/tokenreviews", review).await.bool_at("status.authenticated")
}

#[tokio::test]
async fn tokens_follow_the_signers_keys_and_limit() {
    let folder = tempfile::tempdir().unwrap();
    let socket = folder.path().join("signer.sock");
    let (signer, store) = (Signer::new("one").serve(&socket), Store::in_memory());
    let (server, other) = (start(&socket, &store).await.unwrap(), start(&socket, &store).await.unwrap());
    let first = issue(&server).await;
    assert_eq!(first.int_at("spec.expirationSeconds"), 7200);
    assert!(accepts(&server, &first).await && accepts(&other, &first).await);

    *signer.lock() = Signer::new("two");
    let second = issue(&server).await;
    assert!(accepts(&other, &second).await, "an unknown key is fetched");
    assert!(!accepts(&other, &first).await, "a withdrawn key takes its tokens along");
    let keys = call(&server, "GET", "/openid/v1/jwks", Value::Null).await;
    assert_eq!(keys.items_at("keys").iter().map(|key| key.str_at("kid")).collect::<Vec<_>>(), ["two"]);
}

#[tokio::test]
async fn a_signer_that_breaks_the_rules_issues_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (socket, store) = (folder.path().join("signer.sock"), Store::in_memory());
    let absent = start(&socket, &store).await.err().unwrap().to_string();
    assert!(absent.starts_with("--service-account-signing-endpoint: cannot reach"), "{absent}");

    let signer = Signer::new("one").serve(&socket);
    let server = start(&socket, &store).await.unwrap();
    let with_header = |header| Signer { header, ..Signer::new("one") };
    let cases = [
        (with_header(json!({"alg": "ES256", "kid": "one", "typ": "JWT", "jku": "x"})), "only alg, kid"),
        (with_header(json!({"alg": "ES256", "kid": "one"})), "only alg, kid"),
        (Signer::new("one"), "does not match its key"),
        (with_header(json!({"alg": "ES256", "kid": "nine", "typ": "JWT"})), "does not list"),
        (Signer { is_excluded: true, ..Signer::new("old") }, "excluded from OIDC discovery"),
    ];
    for (faulty, complaint) in cases {
        *signer.lock() = faulty;
        let status = issue(&server).await;
        assert!(status.int_at("code") == 500 && status.str_at("message").contains(complaint), "{status}");
    }
    assert_eq!(call(&server, "GET", "/openid/v1/jwks", Value::Null).await["keys"], json!([]));
}
