//! What operators look at: metrics, health checks and the headers of every answer.

use keelson_primitives::JsonExt;

use crate::support::{Api, CONFIG_MAPS, JSON, config_map};

/// The sum of the samples of `name` that have all these labels.
async fn metric(api: &Api, name: &str, labels: &[(&str, &str)]) -> f64 {
    let page = String::from_utf8(api.get("/metrics").await.bytes.into()).unwrap();
    let samples = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let wanted = samples.filter(|line| labels.iter().all(|(name, value)| line.contains(&format!("{name}={value:?}"))));
    wanted.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[tokio::test]
async fn metrics_follow_requests_and_objects() {
    let api = Api::start().await;
    let maps = ("resource", "configmaps");
    let before = metric(&api, "apiserver_storage_objects", &[maps]).await;
    api.create(CONFIG_MAPS, config_map("a")).await;
    api.send("POST", CONFIG_MAPS, &config_map("a")).await.expect(409);
    let listed = api.get(CONFIG_MAPS).await.bytes.len() as f64;
    let mut watch = api.watch(CONFIG_MAPS, "", JSON).await;
    assert_eq!(watch.take(1).await, ["ADDED a"]);

    let list = [maps, ("verb", "LIST"), ("scope", "namespace")];
    #[rustfmt::skip]
    let cases: [(&str, &[_], f64); 10] = [
        ("apiserver_request_total",                  &[maps, ("verb", "POST"), ("code", "409")], 1.0),
        ("apiserver_request_duration_seconds_count", &list,                                      1.0),
        ("apiserver_response_sizes_sum",             &list,                                      listed),
        ("apiserver_storage_objects",                &[maps],                                    before + 1.0),
        ("apiserver_longrunning_requests",           &[maps, ("verb", "WATCH")],                 1.0),
        ("apiserver_watch_events_total",             &[maps],                                    1.0),
        ("apiserver_current_inflight_requests",      &[("request_kind", "readOnly")],            1.0),
        ("kubernetes_build_info",                    &[("minor", "36")],                         1.0),
        ("kubernetes_feature_enabled",               &[("name", "APIResponseCompression")],      1.0),
        ("kubernetes_feature_enabled",               &[("name", "ShardedListAndWatch")],         0.0),
    ];
    for (name, labels, expected) in cases {
        assert_eq!(metric(&api, name, labels).await, expected, "{name}");
    }
    assert!(metric(&api, "process_resident_memory_bytes", &[]).await > 1e6);
    drop(watch);
    assert_eq!(metric(&api, "apiserver_longrunning_requests", &[maps]).await, 0.0);
    assert_eq!(api.as_user("stranger").get("/metrics").await.code, 403);
}

#[tokio::test]
async fn no_word_of_a_client_becomes_a_label() {
    let api = Api::start().await;
    for path in ["/chosen", "/apis/chosen/v1/pods", "/api/v1/nodes/chosen/chosen", "/api/v1/pods?dryRun=chosen"] {
        api.raw("chosen", path, &[], "").await;
        api.get(path).await;
    }
    assert!(!String::from_utf8_lossy(&api.get("/metrics").await.bytes).contains("chosen"));
}

#[tokio::test]
async fn health_depends_on_the_store() {
    let api = Api::start().await;
    assert_eq!(api.get("/livez?verbose").await.bytes, "[+]ping ok\n[+]etcd ok\nlivez check passed\n");
    assert!(api.get("/").await.expect(200).strings_at("paths").any(|path| path == "/readyz/etcd"));
    api.store.close();
    for (path, code, phrase) in [
        ("/livez", 500, "[-]etcd failed"),
        ("/readyz/etcd", 500, "failed"),
        ("/readyz/ping", 200, "ok"),
        ("/livez/shutdown", 404, "NotFound"),
        ("/livez?exclude=etcd&verbose", 200, "[+]etcd excluded: ok"),
        ("/livez?exclude=other", 500, r#"no matches for "other""#),
        ("/metrics/slis", 200, r#"kubernetes_healthcheck{name="etcd",type="livez"} 0"#),
    ] {
        let reply = api.get(path).await;
        let text = String::from_utf8_lossy(&reply.bytes);
        assert!(reply.code == code && text.contains(phrase), "{path}: {} {text}", reply.code);
    }
}

#[tokio::test]
async fn every_answer_has_an_audit_id_and_is_not_cached() {
    let api = Api::start().await;
    let (found, missing) = (api.get("/version").await, api.get("/nothing").await);
    assert_ne!(found.headers["audit-id"], missing.headers["audit-id"]);
    assert_eq!(missing.headers["cache-control"], "no-cache, private");
    assert_eq!(api.raw("GET", "/version", &[("audit-id", "mine")], "").await.headers["audit-id"], "mine");
}

#[tokio::test]
async fn a_client_can_limit_how_long_it_waits() {
    let api = Api::start().await;
    api.get(&format!("{CONFIG_MAPS}?timeout=soon")).await.expect(400);
    let status = api.get(&format!("{CONFIG_MAPS}?resourceVersion=999999&timeout=1ms")).await.expect(504);
    assert!(status.str_at("message").contains("allotted timeout"), "{status}");
}
