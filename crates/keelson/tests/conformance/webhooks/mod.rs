//! Admission webhooks, served from inside the test.

mod configurations;
mod custom_resources;
mod mutating;
mod requests;
mod validating;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_e2e::{Answer, Scene, until};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::{api_server, with};
use crate::tls_backend::TlsBackend;

const MUTATING: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
const VALIDATING: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
const DENIED: &str = "denied the request: not wanted";

/// A cluster, and a server with a webhook at each path that [`respond`] knows.
struct Bench {
    scene: Scene,
    backend: TlsBackend,
    /// The path and the AdmissionRequest of each call.
    calls: Arc<Mutex<Vec<(String, Value)>>>,
}

async fn respond(path: &str, request: &Value) -> Value {
    let patch = |operations: Value| json!({"allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(operations.to_string())});
    let add = |path: &str, value: Value| patch(json!([{"op": "add", "path": path, "value": value}]));
    let denial = json!({"allowed": false, "status": {"code": 403, "message": "not wanted"}, "warnings": ["beware"]});
    let (object, old) = (request.at("object"), request.at("oldObject"));
    let subject = if object.is_null() { old } else { object };
    match path {
        "/deny" => denial,
        "/judge" if subject.label("verdict") == Some("bad") => denial,
        "/judge" if subject.label("verdict") == Some("hang") => std::future::pending().await,
        "/slow" => {
            tokio::time::sleep(Duration::from_millis(1500)).await;
            json!({"allowed": true})
        }
        "/first" if object.has("data.start") => add("/data/first", json!("yes")),
        "/second" if object.has("data.first") => add("/data/second", json!("yes")),
        "/label" => add("/metadata/labels", json!({"added": "yes"})),
        "/sidecar" => add("/spec/initContainers", json!([{"name": "added", "image": "added"}])),
        "/target" => add("/spec/targetCPUUtilizationPercentage", json!(42)),
        "/replicas" => add("/spec/replicas", json!(7)),
        "/misfit" => add("/no/such/parent", json!(1)),
        "/mistyped" => add("/data", json!(1)),
        "/undecodable" => patch(json!({})),
        _ => json!({"allowed": true}),
    }
}

fn config_map(name: &str) -> Value {
    json!({"metadata": {"name": name}, "data": {"start": "yes"}})
}

fn judged(object: Value, verdict: &str) -> Value {
    with(object, &json!({"metadata": {"labels": {"verdict": verdict}}}))
}

fn rules(operations: &[&str], resources: &[&str]) -> Value {
    json!([{"operations": operations, "apiGroups": ["*"], "apiVersions": ["*"], "resources": resources}])
}

impl Bench {
    fn new() -> Self {
        let (scene, calls) = (api_server(), Arc::new(Mutex::new(Vec::new())));
        let log = calls.clone();
        let backend = TlsBackend::start(&scene, "hook", move |request| {
            let (path, review) = (request.uri().path().to_owned(), serde_json::from_slice::<Value>(request.body()));
            let mut review = review.unwrap();
            let request = review["request"].take();
            if request.name() != "marker" && request.str_at("name") != "marker" {
                log.lock().unwrap().push((path.clone(), request.clone()));
            }
            async move {
                review["response"] = with(respond(&path, &request).await, &json!({"uid": request["uid"]}));
                http::Response::builder().header("content-type", "application/json").body(review.to_string()).unwrap()
            }
        });
        Self { scene, backend, calls }
    }

    /// The webhook at `/name`, for all that is done to `resources` in the scene's namespace.
    fn hook(&self, name: &str, resources: &[&str], change: Value) -> Value {
        let hook = json!({
            "name": format!("{name}.example.com"), "clientConfig": self.backend.client_config(&format!("/{name}")),
            "sideEffects": "None", "admissionReviewVersions": ["v1", "v1beta1"], "rules": rules(&["*"], resources),
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": self.scene.namespace}},
        });
        with(hook, &change)
    }

    /// Returns the new configuration's path once it holds, which a webhook that refuses a marker tells.
    fn register(&self, collection: &str, hooks: &[Value]) -> String {
        let id = keelson_primitives::names::random_suffix();
        let marker = json!({"name": "marker.example.com", "objectSelector": {"matchLabels": {"marker": id}}});
        let hooks = [&[self.hook("deny", &["podtemplates"], marker)], hooks].concat();
        let name = format!("{}-{id}", self.scene.namespace);
        let metadata = json!({"name": name, "labels": {"test": self.scene.namespace}});
        self.scene.create(collection, &json!({"metadata": metadata, "webhooks": hooks}));
        let marker = json!({
            "metadata": {"name": "marker", "labels": {"marker": id}}, "template": crate::fixtures::template("any"),
        });
        until("the webhooks to hold", || (self.post("podtemplates?dryRun=All", &marker).code == 403).then_some(()));
        format!("{collection}/{name}")
    }

    fn post(&self, resource: &str, object: &Value) -> Answer {
        self.scene.api.call("POST", &self.scene.core(resource)).json(object).send()
    }

    /// What creating a ConfigMap would come to.
    fn rehearse(&self) -> Answer {
        self.post("configmaps?dryRun=All", &config_map("rehearsal"))
    }

    fn take_calls(&self) -> Vec<(String, Value)> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }
}
