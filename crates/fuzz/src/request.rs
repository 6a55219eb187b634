//! Whole requests to an API server in memory: paths, queries, media types, tokens, managed fields and validation.
//!
//! An input is lines: the method and URI, the Content-Type, the Accept header, and then the body.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::Request;
use keelson_apiserver::{ApiServer, Config, NodeDialer, NodeStream, UserInfo};
use keelson_pki::ClusterPki;
use keelson_store::Store;
use tokio::runtime::Runtime;

use crate::{POD, Target};

pub const REQUEST: Target = Target { name: "request", seeds, check };

fn seeds() -> Vec<Vec<u8>> {
    let (pods, json) = ("/api/v1/namespaces/default/pods", "application/json");
    let owned = r#"{"metadata":{"managedFields":[{"manager":"a","operation":"Apply","apiVersion":"v1",
        "fieldsType":"FieldsV1","fieldsV1":{"f:spec":{"f:containers":{"k:{\"name\":\"a\"}":{".":{}}}}}}]}}"#;
    let review = r#"{"spec":{"token":"eyJhbGciOiJFUzI1NiJ9.eyJpc3MiOiJhIn0.AAAA"}}"#;
    let shard = "shardRange(object.metadata.uid,%270x0000000000000000%27,%270x8000000000000000%27)";
    let seeds = [
        format!(
            "POST /api/v1/namespaces/default/serviceaccounts\n{json}\n*/*\n{{\"metadata\":{{\"name\":\"default\"}}}}"
        ),
        format!("POST {pods}?fieldValidation=Strict\n{json}\n{json};as=Table;v=v1;g=meta.k8s.io\n{POD}"),
        format!(
            "PATCH {pods}/a?fieldManager=b&force=true&dryRun=All\napplication/apply-patch+yaml\napplication/yaml\n{POD}"
        ),
        format!(
            "PATCH {pods}/a\napplication/merge-patch+json\napplication/vnd.kubernetes.protobuf;q=0.9, */*\n{owned}"
        ),
        format!("GET {pods}?limit=1&labelSelector=app&fieldSelector=spec.nodeName%3D&resourceVersion=0\n\n\n"),
        format!("GET {pods}?continue=eyJ2IjoibWV0YS5rOHMuaW8vdjEiLCJydiI6MSwic3RhcnQiOiJhIn0\n\n\n"),
        format!("GET {pods}?watch=1&shardSelector={shard}\n\n\n"),
        format!("DELETE {pods}/a?dryRun=All\n{json}\n\n{{\"gracePeriodSeconds\":1,\"propagationPolicy\":\"Orphan\"}}"),
        format!("POST /apis/authentication.k8s.io/v1/tokenreviews\n{json}\n\n{review}"),
    ];
    seeds.map(String::into_bytes).into()
}

struct NoNodes;

#[async_trait]
impl NodeDialer for NoNodes {
    async fn dial(&self, _: &str) -> io::Result<Box<dyn NodeStream>> {
        Err(io::ErrorKind::NotConnected.into())
    }
}

static SERVER: LazyLock<(Runtime, ApiServer)> = LazyLock::new(|| {
    // There is no I/O driver, so whatever an input names, the server cannot open a socket.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().expect("a runtime");
    let pki = ClusterPki::open(tempfile::tempdir().expect("a folder").path()).expect("keys");
    let config = Config {
        service_ranges: vec!["10.96.0.0/16".parse().expect("a range")],
        node_port_range: 30000..=32767,
        advertise_address: "127.0.0.1:6443".parse().expect("an address"),
        client_ca_pem: pki.authority.certificate().to_owned(),
        service_account_key_pem: pki.service_account_key,
        service_account_issuer: "https://kubernetes.default.svc".into(),
        feature_gates: keelson_primitives::FeatureGates::parse("ShardedListAndWatch=true").expect("a gate"),
        nodes: Arc::new(NoNodes),
        build: Default::default(),
    };
    let server = runtime.block_on(async { ApiServer::start(config, Store::in_memory()).await }).expect("a server");
    (runtime, server)
});

fn request(input: &[u8]) -> Option<Request<Bytes>> {
    let mut lines = input.splitn(4, |byte| *byte == b'\n');
    let (method, uri) = str::from_utf8(lines.next()?).ok()?.split_once(' ')?;
    let request = Request::builder()
        .method(method)
        .uri(uri)
        .header("content-type", lines.next()?)
        .header("accept", lines.next()?);
    let request = request.body(Bytes::copy_from_slice(lines.next()?)).ok()?;
    // A proxy request would dial whatever address an earlier input had stored.
    (!request.uri().path().contains("proxy") && !request.uri().path().contains('%')).then_some(request)
}

fn check(input: &[u8]) {
    let Some(request) = request(input) else { return };
    let (runtime, server) = &*SERVER;
    let answer = server.call(UserInfo::new("fuzzer", &["system:masters"]), request);
    // A request may rightly wait, as for a revision that is still to come.
    if let Ok(response) = runtime.block_on(async { tokio::time::timeout(Duration::from_millis(200), answer).await }) {
        assert_ne!(response.status(), 500);
    }
}
