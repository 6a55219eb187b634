//! Admission plugins, as they see the store.

use serde_json::json;

use crate::support::{Api, PODS, pod};

#[tokio::test]
async fn a_new_pod_sees_the_current_default_priority() {
    const CLASSES: &str = "/apis/scheduling.k8s.io/v1/priorityclasses";
    let api = Api::start().await;
    let priority = async |name| api.create(PODS, pod(name, None)).await["spec"]["priority"].clone();
    assert_eq!(priority("before").await, 0);
    api.create(CLASSES, json!({"metadata": {"name": "usual"}, "value": 5, "globalDefault": true})).await;
    assert_eq!(priority("during").await, 5);
    api.delete(&format!("{CLASSES}/usual")).await.expect(200);
    assert_eq!(priority("after").await, 0);
}
