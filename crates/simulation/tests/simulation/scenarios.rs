//! Sequences of faults that seeds seldom hit, played on purpose.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use keelson_apiserver::{ApiServer, UserInfo};
use keelson_client::{Client, Clients};
use keelson_primitives::JsonExt;
use keelson_store::Store;
use serde_json::json;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::components::{self, Component};
use crate::dice::Dice;
use crate::history::History;
use crate::kubelets::Kubelets;
use crate::server::{self, Admin};
use crate::workloads::{BUDGETS, Kind, PODS, is_terminating, pod_spec};
use crate::{checks, clock};

const A_WHILE: Duration = Duration::from_secs(30);

/// A cluster in which nothing fails until `outage`. From then on, the components' caches of pods stand still and the
/// answers to bindings are lost.
struct Stage {
    admin: Admin,
    kubelets: Kubelets,
    history: History,
    outage: CancellationToken,
}

/// Plays a scenario, whose history must be safe.
fn play(scenario: impl AsyncFnOnce(&Stage)) {
    let store = Store::in_memory();
    clock::run(&store, async {
        let (server, history, outage) =
            (server::start(store.clone()).await, History::default(), CancellationToken::new());
        let admin = Admin::new(server.clone());
        let kubelets = Kubelets::start(&admin, &history, Dice::new(0)).await;
        for component in [Component::Controllers, Component::Scheduler] {
            let (server, outage) = (server.clone(), outage.clone());
            let clients: Clients = Arc::new(move |user| client(server.clone(), UserInfo::named(user), outage.clone()));
            tokio::spawn(components::run(component, clients, CancellationToken::new()));
        }
        sleep(A_WHILE).await;
        let stage = Stage { admin, kubelets, history, outage };
        scenario(&stage).await;
        assert_eq!(checks::history(&stage.history.changes()), Ok(()));
    });
}

fn client(server: ApiServer, user: UserInfo, outage: CancellationToken) -> Client {
    Client::new(move |request: Request<Bytes>| {
        let (uri, outage) = (request.uri().to_string(), outage.clone());
        let answer = server.call(user.clone(), request);
        async move {
            let mut response = answer.await;
            if uri.ends_with("/binding") && outage.is_cancelled() {
                *response.status_mut() = StatusCode::GATEWAY_TIMEOUT;
            }
            if !uri.starts_with("/api/v1/pods?") || !uri.contains("watch=") {
                return response;
            }
            let until_outage = |body| BodyStream::new(body).take_until(outage.cancelled_owned());
            response
                .map(|body| StreamBody::new(until_outage(body).chain(futures_util::stream::pending())).boxed_unsync())
        }
    })
}

#[test]
fn a_pod_whose_binding_lost_its_answer_keeps_its_room() {
    play(async |Stage { admin, kubelets, history, outage }| {
        let mut spec = pod_spec("example.com/app:1", 1000, "");
        admin.send("POST", PODS, &json!({"metadata": {"name": "first"}, "spec": spec})).await;
        spec["nodeSelector"] = json!({"kubernetes.io/hostname": "small"});
        admin.send("POST", PODS, &json!({"metadata": {"name": "second"}, "spec": spec})).await;
        sleep(A_WHILE).await;
        outage.cancel();
        kubelets.add_node("small", 1).await;
        // Before the retry, a node appears that the first pod would prefer.
        sleep(Duration::from_millis(200)).await;
        kubelets.add_node("large", 100).await;
        sleep(A_WHILE).await;
        let state = history.state();
        assert_eq!(state.of_kind("Pod").map(|pod| pod.str_at("spec.nodeName")).collect::<Vec<_>>(), ["small", ""]);
    });
}

#[test]
fn a_new_budget_does_not_count_a_pod_that_was_evicted_under_the_old_one() {
    play(async |Stage { admin, kubelets, history, outage }| {
        kubelets.add_node("a", 4).await;
        let set = Kind::StatefulSet.object("db", json!({"replicas": 3}), pod_spec("example.com/app:1", 0, ""));
        admin.send("POST", &Kind::StatefulSet.collection(), &set).await;
        sleep(A_WHILE).await;
        outage.cancel();
        let spec = json!({"minAvailable": 2, "selector": {"matchLabels": {"app": "db"}}});
        for pod in ["db-0", "db-1"] {
            admin.send("DELETE", &format!("{BUDGETS}/db"), &json!({})).await;
            admin.send("POST", BUDGETS, &json!({"metadata": {"name": "db"}, "spec": spec})).await;
            sleep(A_WHILE).await;
            admin.evict(pod).await;
        }
        sleep(A_WHILE).await;
        let state = history.state();
        let left: Vec<_> = state.of_kind("Pod").filter(|pod| !is_terminating(pod)).map(|pod| pod.name()).collect();
        assert_eq!(left, ["db-1", "db-2"]);
    });
}
