//! Lists and watches of one shard.

use keelson_apiserver::Config;
use keelson_primitives::{FeatureGates, JsonExt};
use keelson_schema::protobuf;
use keelson_store::Store;

use crate::support::{Api, CONFIG_MAPS, JSON, PROTOBUF, config, config_map, names};

const HALVES: [&str; 2] = [
    "shardRange(object.metadata.uid, '0x0000000000000000', '0x8000000000000000')",
    "shardRange(object.metadata.uid, '0x8000000000000000', '0x10000000000000000')",
];

fn query(selector: &str) -> String {
    format!("shardSelector={}", selector.replace(' ', "+"))
}

#[tokio::test]
async fn two_halves_hold_every_object_once() {
    let feature_gates = FeatureGates::parse("ShardedListAndWatch=true").unwrap();
    let api = Api::start_with(Config { feature_gates, ..config() }, Store::in_memory()).await;
    let mut watches = Vec::new();
    for half in HALVES {
        watches.push(api.watch(CONFIG_MAPS, &query(half), JSON).await);
    }
    for number in 10..74 {
        api.create(CONFIG_MAPS, config_map(&format!("map-{number}"))).await;
    }

    let mut seen = Vec::new();
    for (half, mut watch) in HALVES.into_iter().zip(watches) {
        let url = format!("{CONFIG_MAPS}?{}", query(half));
        let list = api.get(&url).await.expect(200);
        assert_eq!(list.str_at("metadata.shardInfo.selector"), half);
        let added: Vec<_> = names(&list).iter().map(|name| format!("ADDED {name}")).collect();
        assert_eq!(watch.take(added.len()).await, added);
        seen.extend(names(&list).into_iter().map(str::to_owned));

        let page = protobuf::decode(&api.get_as(&format!("{url}&limit=1"), PROTOBUF).await.bytes).unwrap();
        assert_eq!(page.str_at("metadata.shardInfo.selector"), half);
        assert!(page.has("metadata.continue") && !page.has("metadata.remainingItemCount"));
    }
    seen.sort();
    assert_eq!(seen, names(&api.get(CONFIG_MAPS).await.expect(200)));
    api.get(&format!("{CONFIG_MAPS}?shardSelector=true")).await.expect(400);
}

#[tokio::test]
async fn without_the_gate_a_list_is_whole_and_says_so() {
    let api = Api::start().await;
    api.create(CONFIG_MAPS, config_map("a")).await;
    for half in HALVES {
        let reply = api.get(&format!("{CONFIG_MAPS}?{}", query(half))).await;
        assert!(reply.headers["warning"].to_str().unwrap().contains("ShardedListAndWatch"));
        assert_eq!(names(&reply.expect(200)), ["a"]);
        assert!(!reply.expect(200).has("metadata.shardInfo"));
    }
}
