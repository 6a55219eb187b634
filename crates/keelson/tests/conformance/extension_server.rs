//! An extension API server inside the test. Like a real one, it learns whom to believe from the cluster.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use keelson_e2e::Api;
use keelson_pki::{Authority, ClientVerifier};
use keelson_primitives::{JsonExt, time};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

pub const API_SERVICES: &str = "/apis/apiregistration.k8s.io/v1/apiservices";
pub const GROUP: &str = "wardle.example.com";
pub const ROOT: &str = "/apis/wardle.example.com/v1alpha1";

type Answer = Response<UnsyncBoxBody<Bytes, Infallible>>;
/// By name. Namespaces are not told apart.
type Flunders = Arc<Mutex<BTreeMap<String, Value>>>;

/// Serves flunders and the three metrics APIs as the Service `api`, until it is dropped.
pub struct ExtensionServer {
    pub address: SocketAddr,
    namespace: String,
    ca_bundle: String,
    _runtime: Runtime,
}

impl ExtensionServer {
    /// Listens on `ip`, which must be one of this machine's.
    pub fn start(api: &Api, namespace: &str, ip: &str) -> Self {
        let published = api.get("/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication");
        let verifier = ClientVerifier::new(published.str_at("data.requestheader-client-ca-file")).unwrap();
        let names: Vec<String> = serde_json::from_str(published.str_at("data.requestheader-allowed-names")).unwrap();
        let authority = Authority::generate("extension").unwrap();
        let identity = authority.issue_server("api", vec![format!("api.{namespace}.svc")]).unwrap();
        let acceptor = TlsAcceptor::from(keelson_pki::server_config(&identity).unwrap());
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let listener = runtime.block_on(tokio::net::TcpListener::bind((ip, 0))).unwrap();
        let (address, flunders) = (listener.local_addr().unwrap(), Flunders::default());
        runtime.spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                let Ok(stream) = acceptor.accept(socket).await else { continue };
                let caller = verifier.verify(stream.get_ref().1.peer_certificates().unwrap_or_default());
                if caller.is_ok_and(|caller| names.is_empty() || names.contains(&caller.common_name)) {
                    let flunders = flunders.clone();
                    let service = service_fn(move |request| answer(request, flunders.clone()));
                    tokio::spawn(async move {
                        let builder = auto::Builder::new(TokioExecutor::new());
                        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await
                    });
                }
            }
        });
        let ca_bundle = BASE64_STANDARD.encode(authority.certificate());
        Self { address, namespace: namespace.to_owned(), ca_bundle, _runtime: runtime }
    }

    /// A Service that leads here. Endpoints could not name a loopback address.
    pub fn service(&self) -> Value {
        json!({"metadata": {"name": "api"}, "spec": {"type": "ExternalName", "externalName": self.address.ip()}})
    }

    pub fn api_service(&self, group: &str, version: &str) -> Value {
        json!({
            "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService",
            "metadata": {"name": format!("{version}.{group}")},
            "spec": {
                "group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100,
                "service": {"namespace": self.namespace, "name": "api", "port": self.address.port()},
                "caBundle": self.ca_bundle,
            },
        })
    }
}

fn reply(code: u16, body: &Value) -> Answer {
    let body = Full::new(Bytes::from(body.to_string())).boxed_unsync();
    Response::builder().status(code).header("content-type", "application/json").body(body).unwrap()
}

async fn answer(mut request: Request<Incoming>, flunders: Flunders) -> Result<Answer, Infallible> {
    let uri = request.uri().clone();
    let query = uri.query().unwrap_or_default();
    let segments: Vec<_> = uri.path().split('/').skip(1).collect();
    let found = |body: Value| reply(200, &body);
    Ok(match segments[..] {
        ["apis", group, version] => {
            let verbs = ["create", "delete", "deletecollection", "get", "list", "update"];
            let flunder = json!({"name": "flunders", "namespaced": true, "kind": "Flunder", "verbs": verbs});
            let resources = Vec::from_iter((group == GROUP).then_some(flunder));
            found(
                json!({"kind": "APIResourceList", "groupVersion": format!("{group}/{version}"), "resources": resources}),
            )
        }
        ["openapi", "v2"] => {
            let get = json!({"get": {"responses": {"200": {"schema": {"$ref": "#/definitions/wardle.Flunder"}}}}});
            let paths = json!({format!("{ROOT}/flunders"): get, "/api/v1/intruders": {}});
            found(json!({"swagger": "2.0", "paths": paths, "definitions": {"wardle.Flunder": {"type": "object"}}}))
        }
        ["openapi", "v3"] => {
            found(json!({"paths": {&ROOT[1..]: {"serverRelativeURL": format!("/openapi/v3{ROOT}?hash=AB12")}}}))
        }
        ["openapi", "v3", ..] => found(json!({"info": {"title": "Wardle"}})),
        ["apis", "metrics.k8s.io", _, "nodes"] => found(json!({"items": [{"metadata": {"name": "theirs"}}]})),
        ["apis", "custom.metrics.k8s.io" | "external.metrics.k8s.io", ..] => {
            // A metric's name is its value.
            found(json!({"items": [{"value": segments.last(), "timestamp": time::now()}]}))
        }
        ["apis", GROUP, _, "headers"] => {
            let all = |name| request.headers().get_all(name).iter().map(|it| it.to_str().unwrap()).collect::<Value>();
            found(request.headers().keys().map(|name| (name.as_str(), all(name))).collect())
        }
        ["apis", GROUP, _, "redirects"] => {
            Response::builder().status(302).header("location", ROOT).body(UnsyncBoxBody::default()).unwrap()
        }
        ["apis", GROUP, _, "echoes"] => {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async move {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut from, &mut to).await
            });
            let switched = Response::builder().status(101).header("connection", "Upgrade").header("upgrade", "echo");
            switched.body(UnsyncBoxBody::default()).unwrap()
        }
        ["apis", GROUP, .., "flunders"] if query.contains("watch=") => {
            let event = |flunder| Ok(Frame::data(format!("{}\n", json!({"type": "ADDED", "object": flunder})).into()));
            let events: Vec<_> = flunders.lock().unwrap().values().cloned().map(event).collect();
            Response::new(StreamBody::new(stream::iter(events).chain(stream::pending())).boxed_unsync())
        }
        ["apis", GROUP, .., "flunders"] => store(request, "", &flunders).await,
        ["apis", GROUP, .., "flunders", name] => store(request, name, &flunders).await,
        _ => reply(404, &json!({"kind": "Status", "code": 404, "reason": "NotFound"})),
    })
}

async fn store(request: Request<Incoming>, name: &str, flunders: &Flunders) -> Answer {
    let (head, body) = request.into_parts();
    let sent: Value = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
    let mut flunders = flunders.lock().unwrap();
    let list = |items: Value| json!({"kind": "FlunderList", "metadata": {"resourceVersion": "1"}, "items": items});
    let outcome = match (head.method.as_str(), name) {
        ("POST" | "PUT", _) => {
            flunders.insert(sent.name().to_owned(), sent.clone());
            Some(sent)
        }
        ("DELETE", "") => Some(list(std::mem::take(&mut *flunders).into_values().collect())),
        ("DELETE", _) => flunders.remove(name),
        (_, "") => Some(list(flunders.values().cloned().collect())),
        _ => flunders.get(name).cloned(),
    };
    outcome.map_or_else(|| reply(404, &json!({"kind": "Status", "code": 404})), |body| reply(200, &body))
}
