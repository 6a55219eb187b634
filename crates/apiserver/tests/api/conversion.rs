//! Custom resources whose versions a webhook converts between.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use keelson_pki::Identity;
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::custom_resources::APPLY;
use crate::definitions::{DEFINITION, DEFINITIONS, WIDGETS, definition, version, widget};
use crate::support::{Api, JSON, MERGE, names};

const NEWER: &str = "/apis/a.test/v2/namespaces/default/widgets";

/// How many objects each review held.
type Calls = Arc<Mutex<Vec<usize>>>;

/// `v2` calls `spec.hue` `spec.color`. The hue `broken` cannot be converted.
fn convert(mut review: Value, calls: &Calls) -> Value {
    let mut request = review.remove_at("request").unwrap();
    let wanted = request.at("desiredAPIVersion").clone();
    let (from, to) = if wanted == "a.test/v2" { ("spec.hue", "spec.color") } else { ("spec.color", "spec.hue") };
    let mut result = json!({"status": "Success"});
    for object in request.items_at_mut("objects") {
        if object.str_at(from) == "broken" {
            result = json!({"status": "Failure", "message": "no such hue"});
        }
        object.remove_at(from).into_iter().for_each(|value| object.set_at(to, value));
        object.set_at("apiVersion", wanted.clone());
        object.set_at("spec.stray", true);
    }
    calls.lock().push(request.items_at("objects").len());
    review.set_at("response", json!({"uid": request["uid"], "result": result, "convertedObjects": request["objects"]}));
    review
}

async fn start(review_version: &str) -> (Api, Calls) {
    let key = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let identity = Identity { certificate: key.cert.pem(), key: key.signing_key.serialize_pem() };
    let acceptor = TlsAcceptor::from(keelson_pki::server_config(&identity).unwrap());
    let (listener, calls) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Calls::default());
    let (url, counted) = (format!("https://{}", listener.local_addr().unwrap()), calls.clone());
    let service = hyper::service::service_fn(move |request: http::Request<Incoming>| {
        let calls = counted.clone();
        async move {
            let review = serde_json::from_slice(&request.collect().await?.to_bytes()).unwrap();
            Ok::<_, hyper::Error>(http::Response::new(convert(review, &calls).to_string()))
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (stream, service) = (TokioIo::new(acceptor.accept(socket).await.unwrap()), service.clone());
            tokio::spawn(
                async move { auto::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await },
            );
        }
    });

    let mut v2 = version("v2", json!({"color": {"type": "string"}, "size": {"type": "integer"}}));
    v2.set_at("selectableFields", json!([{"jsonPath": ".spec.color"}]));
    let mut widgets = definition(&[version("v1", json!({"hue": {"type": "string"}, "size": {"type": "integer"}})), v2]);
    let client = json!({"url": url, "caBundle": BASE64_STANDARD.encode(identity.certificate)});
    let webhook = json!({"clientConfig": client, "conversionReviewVersions": ["v9", review_version]});
    widgets.set_at("spec.conversion", json!({"strategy": "Webhook", "webhook": webhook}));
    let api = Api::start().await;
    api.create(DEFINITIONS, widgets).await;
    (api, calls)
}

fn newer(name: &str, spec: Value) -> Value {
    let mut object = widget(name, spec);
    object.set_at("apiVersion", "a.test/v2");
    object
}

#[tokio::test]
async fn a_list_is_converted_in_one_call_and_an_event_once_for_all_watchers() {
    for review_version in ["v1", "v1beta1"] {
        let (api, calls) = start(review_version).await;
        api.create(WIDGETS, widget("a", json!({"hue": "red"}))).await;
        api.create(WIDGETS, widget("b", json!({"hue": "blue"}))).await;
        let list = api.get(&format!("{NEWER}?fieldSelector=spec.color=blue")).await.expect(200);
        assert_eq!((names(&list), &list["items"][0]["spec"]), (vec!["b"], &json!({"color": "blue"})));

        let from = format!("resourceVersion={}", list.str_at("metadata.resourceVersion"));
        let watches = [api.watch(NEWER, &from, JSON).await, api.watch(NEWER, &from, JSON).await];
        api.create(WIDGETS, widget("c", json!({"hue": "grey"}))).await;
        for mut watch in watches {
            assert_eq!(watch.next().await.unwrap().at("object.spec"), &json!({"color": "grey"}));
        }
        assert_eq!(*calls.lock(), [2, 1]);

        assert_eq!(api.create(NEWER, newer("d", json!({"color": "pink"}))).await.str_at("spec.color"), "pink");
        assert_eq!(api.get(&format!("{WIDGETS}/d")).await.expect(200).at("spec"), &json!({"hue": "pink"}));
    }
}

#[tokio::test]
async fn managers_keep_their_fields_across_versions() {
    let (api, _) = start("v1").await;
    let (one, two) = (format!("{WIDGETS}/a?fieldManager=one"), format!("{NEWER}/a?fieldManager=two"));
    api.patch(&one, APPLY, widget("a", json!({"hue": "red", "size": 1}))).await.expect(201);
    let conflict = api.patch(&two, APPLY, newer("a", json!({"color": "blue"}))).await.expect(409);
    assert!(conflict.str_at("message").contains(".spec.hue"), "{conflict}");
    api.patch(&format!("{two}&force=true"), APPLY, newer("a", json!({"color": "blue"}))).await.expect(200);
    assert_eq!(api.patch(&one, APPLY, widget("a", json!({}))).await.expect(200).at("spec"), &json!({"hue": "blue"}));
}

#[tokio::test]
async fn a_failing_webhook_stops_only_what_needs_it() {
    let (api, _) = start("v1").await;
    api.create(WIDGETS, widget("a", json!({"hue": "broken"}))).await;
    assert!(api.get(NEWER).await.expect(500).str_at("message").ends_with("failed: no such hue"));
    assert_eq!(api.watch(NEWER, "", JSON).await.next().await.unwrap()["type"], "ERROR");
    api.send("POST", NEWER, &newer("b", json!({"color": "broken"}))).await.expect(500);
    api.patch(&format!("{WIDGETS}/a"), MERGE, json!({"spec": {"size": 1}})).await.expect(200);

    let mut watch = api.watch(WIDGETS, "", JSON).await;
    api.delete(DEFINITION).await.expect(200);
    assert_eq!(watch.take(2).await, ["ADDED a", "DELETED a"]);
}
