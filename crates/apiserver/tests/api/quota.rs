//! Quotas, as the write path charges them.

use futures_util::future::join_all;
use serde_json::json;

use crate::support::{Api, CONFIG_MAPS, MERGE, config_map};

const QUOTAS: &str = "/api/v1/namespaces/default/resourcequotas";

#[tokio::test]
async fn exactly_what_is_stored_is_charged_however_creates_race() {
    let (api, hard) = (Api::start().await, json!({"configmaps": "10"}));
    api.create(QUOTAS, json!({"metadata": {"name": "q"}, "spec": {"hard": hard}})).await;
    let status = json!({"status": {"hard": hard, "used": {"configmaps": "0"}}});
    api.patch(&format!("{QUOTAS}/q/status"), MERGE, status).await.expect(200);
    let used = async || api.get(&format!("{QUOTAS}/q")).await.expect(200)["status"]["used"]["configmaps"].clone();

    let dry_run = format!("{CONFIG_MAPS}?dryRun=All");
    api.create(CONFIG_MAPS, config_map("first")).await;
    api.create(&dry_run, config_map("dry")).await;
    api.send("POST", CONFIG_MAPS, &config_map("first")).await.expect(409);
    assert_eq!(used().await, "1");

    let maps: Vec<_> = (0..40).map(|i| config_map(&format!("c{i}"))).collect();
    let replies = join_all(maps.iter().map(|map| api.send("POST", CONFIG_MAPS, map))).await;
    let count = |code| replies.iter().filter(|reply| reply.code == code).count();
    assert_eq!((count(201), count(403), used().await), (9, 31, json!("10")));
    api.send("POST", &dry_run, &config_map("dry")).await.expect(403);
}
