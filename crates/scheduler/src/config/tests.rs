//! What a configuration becomes, and how a wrong one is refused.

use serde_json::json;

use super::*;
use crate::plugin::Plugin;

fn read(mut document: Value) -> Result<Config> {
    (document["apiVersion"], document["kind"]) = (API_VERSION.into(), KIND.into());
    Config::from_json(&document)
}

fn with_plugins(plugins: Value) -> Value {
    json!({"profiles": [{"plugins": plugins}]})
}

fn with_arguments(name: &str, args: Value) -> Value {
    json!({"profiles": [{"pluginConfig": [{"name": name, "args": args}]}]})
}

#[test]
fn an_empty_profile_is_the_default() {
    assert_eq!(read(json!({"profiles": [{}]})).unwrap().profiles, Config::default().profiles);
}

#[test]
fn a_point_overrides_multi_point_which_overrides_the_defaults() {
    let plugins = json!({
        "multiPoint": {"enabled": [{"name": "NodeAffinity", "weight": 7}], "disabled": [{"name": "TaintToleration"}]},
        "score": {"enabled": [{"name": "TaintToleration", "weight": 9}], "disabled": [{"name": "ImageLocality"}]},
        "postFilter": {"disabled": [{"name": "*"}]},
    });
    let profile = read(with_plugins(plugins)).unwrap().profiles.remove(0);
    let scorers = [Plugin::NodeAffinity, Plugin::TaintToleration, Plugin::ImageLocality, Plugin::PodTopologySpread];
    assert_eq!(scorers.map(|plugin| profile.weight(plugin)), [7, 9, 0, 2]);
    let workers = [Plugin::NodeAffinity, Plugin::TaintToleration, Plugin::DefaultPreemption];
    assert_eq!(workers.map(|plugin| profile.filters(plugin)), [true, false, false]);
}

#[test]
fn what_would_not_be_honoured_is_named() {
    let ratio = |shape| json!({"scoringStrategy": {"type": "RequestedToCapacityRatio", "requestedToCapacityRatio": {"shape": shape}}});
    #[rustfmt::skip]
    let cases = [
        (json!({"parallelism": 4}),                      "parallelism: is not supported"),
        (json!({"extenders": [{}]}),                     "extenders: extenders are not supported"),
        (json!({"percentageOfNodesToScore": 50}),        "percentageOfNodesToScore: must be 0 or 100"),
        (json!({"podInitialBackoffSeconds": 11}),        "podMaxBackoffSeconds: must not be less"),
        (json!({"profiles": 3}),                         "profiles: must be a list"),
        (json!({"profiles": [{}, {}]}),                  "profiles[0].schedulerName: is required"),
        (json!({"profiles": [{"schedulerName": "a"}, {"schedulerName": "a"}]}), "profiles[1].schedulerName: another"),
        (with_plugins(json!({"score": {"enabled": [{"name": "Coscheduling"}]}})), "enabled[0].name: unknown variant `Coscheduling`"),
        (with_plugins(json!({"score": {"enabled": [{"name": "NodePorts"}]}})),    "NodePorts has no score step"),
        (with_plugins(json!({"multiPoint": {"disabled": [{"name": "*"}]}})),      "queueSort: PrioritySort must stay"),
        (with_plugins(json!({"preFilter": {"disabled": [{"name": "NodePorts"}]}})), "disable it in filter too"),
        (with_arguments("NodePorts", json!({})),                                  "NodePorts takes no arguments"),
        (with_arguments("VolumeBinding", json!({"shape": []})),                   "args.shape: is not supported"),
        (with_arguments("NodeResourcesFit", ratio(json!([{"utilization": 5}, {"utilization": 5}]))), "shape[1].utilization: must be greater"),
        (with_arguments("PodTopologySpread", json!({"defaultConstraints": [{}]})), "needs the defaultingType List"),
    ];
    for (document, expected) in cases {
        let error = read(document).err().map(|error| error.to_string()).unwrap_or_default();
        assert!(error.contains(expected), "{error:?} lacks {expected:?}");
    }
}
