use std::time::Duration;

use futures_util::future::join_all;

use super::*;

/// Its tokens are the `status` to answer with.
async fn echoing_webhook(cache_ttl: Duration) -> (Remote, External) {
    let remote = Remote::start(|request| {
        let mut review: Value = serde_json::from_slice(request.body()).unwrap();
        match serde_json::from_str(review["spec"]["token"].as_str().unwrap()) {
            Ok(status) => review["status"] = status,
            Err(_) if review["spec"]["token"] == "forbidden" => return reply(403, ""),
            Err(_) => review["status"] = json!({"error": format!("no {}", review["spec"]["token"])}),
        }
        reply(200, review)
    })
    .await;
    let webhook = Some(WebhookSettings { endpoint: remote.endpoint(), version: "v1".into(), cache_ttl });
    (remote, start(Settings { configuration: None, webhook }).unwrap())
}

fn yes(changes: Value) -> String {
    merged(json!({"authenticated": true, "user": {"username": "bo", "groups": ["g"]}}), changes).to_string()
}

#[tokio::test]
async fn only_a_clear_yes_for_a_wanted_audience_counts() {
    let (remote, external) = echoing_webhook(Duration::ZERO).await;
    #[rustfmt::skip]
    let cases = [
        (yes(json!({})),                           r#"bo ["g"]"#),
        (yes(json!({"audiences": ["x", "api"]})),  r#"bo ["g"]"#),
        (yes(json!({"audiences": ["x"]})),         "nobody"),
        (yes(json!({"audiences": "x"})),           "does not describe a user"),
        (yes(json!({"authenticated": "true"})),    "nobody"),
        (yes(json!({"user": {"username": null}})), "does not describe a user"),
        ("secret".into(),                          r#"no "[token]""#),
        ("forbidden".into(),                       "answered 403"),
    ];
    for (token, expected) in cases {
        let verdict = verdict(&external, &token).await;
        assert!(verdict.contains(expected), "{token}: {verdict}");
    }
    let sent: Value = serde_json::from_slice(remote.requests.lock()[0].body()).unwrap();
    assert_eq!(json!([sent["apiVersion"], sent["spec"]["audiences"]]), json!(["authentication.k8s.io/v1", ["api"]]));
    // A webhook that names no audience speaks for the API's only.
    assert!(external.authenticate(&yes(json!({})), &["x".into()]).await.unwrap().is_none());
}

#[tokio::test]
async fn answers_are_kept_and_shared_but_faults_are_not_kept() {
    let hour = Duration::from_secs(3600);
    let cases = [
        (hour, yes(json!({})), 1),
        (hour, "{}".into(), 1),
        (hour, "forbidden".into(), 2),
        (Duration::ZERO, yes(json!({})), 2),
    ];
    for (ttl, token, calls) in cases {
        let (remote, external) = echoing_webhook(ttl).await;
        join_all([(); 5].map(|()| verdict(&external, &token))).await;
        verdict(&external, &token).await;
        assert_eq!(remote.count("/"), calls, "{token}");
    }
}
