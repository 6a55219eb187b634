//! The rules by which a DaemonSet covers nodes and updates them.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use keelson_primitives::JsonExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::verdict::Welcome;
use super::*;
use crate::testing::{at, ready_pod};

const NOW: i64 = 1000;

fn set(pod: Value, strategy: &Value) -> DaemonSet {
    let metadata = json!({"annotations": {"deprecated.daemonset.template.generation": "2"}});
    let spec = json!({"minReadySeconds": 10, "template": {"spec": pod}, "updateStrategy": strategy});
    DaemonSet::deserialize(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn rules(set: &DaemonSet) -> Rules {
    let mut latest = Revision { template: Some(set.spec.template.clone()), ..Revision::default() };
    let mut earlier = Revision::default();
    (latest.meta.name, earlier.meta.name) = ("new".into(), "old".into());
    Rules::new(set, &History { latest: latest.into(), earlier: vec![earlier.into()], collisions: 0 }).unwrap()
}

fn node(name: &str, taint: Option<(&str, &str)>) -> NodeView {
    let taints = Vec::from_iter(taint.map(|(key, effect)| json!({"key": key, "effect": effect})));
    let node = json!({"metadata": {"name": name, "labels": {"disk": "ssd"}}, "spec": {"taints": taints}});
    serde_json::from_str(&node.to_string()).unwrap()
}

/// Words name pods, oldest first: their node's letter, then `o` old revision, `u` unknown revision, `!` unready, `~`
/// just ready, `t` terminating, `f` failed, `p` not yet bound. Nodes `a` to `c` suit; `s` has a `NoSchedule` taint, `x` a
/// `NoExecute` one, and `g` is gone.
fn site(words: &str, name: &str) -> ledger::Site {
    let pod = |(age, word): (i64, &str)| {
        let (mut pod, has) = (ready_pod(word), |mark| word[1..].contains(mark));
        let hash = [('o', "old"), ('u', "unknown")].into_iter().find(|(mark, _)| has(*mark)).map_or("new", |it| it.1);
        pod.meta.labels = [(REVISION_LABEL, hash), (pod::GENERATION_LABEL, "2")].into_iter().collect();
        (pod.meta.created, pod.meta.deletion) = (at(age), has('t').then(|| at(0)));
        pod.ready_since = (!has('!') && !has('f')).then(|| at(if has('~') { NOW - 1 } else { 0 }));
        pod.phase = if has('f') { PodPhase::Failed } else { PodPhase::Running };
        pod.node_name = if has('p') { "" } else { name }.into();
        Arc::new(pod)
    };
    let taint = [("s", "NoSchedule"), ("x", "NoExecute")].into_iter().find(|(tainted, _)| *tainted == name);
    let pods = (0..).zip(words.split_whitespace()).filter(|(_, word)| word.starts_with(name)).map(pod);
    ((name != "g").then(|| node(name, taint).into()), pods.collect())
}

fn names(letters: &str) -> BTreeSet<CompactString> {
    letters.split_whitespace().map(Into::into).collect()
}

/// The plan as `+NODE` to create and `-POD` to delete.
fn steps(plan: &Plan) -> String {
    let created = plan.create.iter().map(|node| format!("+{node}"));
    created.chain(plan.delete.iter().map(|pod| format!("-{}", pod.meta.name))).collect::<Vec<_>>().join(" ")
}

fn first_pass(set: &DaemonSet, words: &str) -> (Ledger, Plan) {
    let mut ledger = Ledger::new(rules(set));
    let plan = ledger.plan(set, names("a b c g s x"), &|name| site(words, name), at(NOW));
    (ledger, plan)
}

#[test]
fn a_node_must_suit_the_template() {
    use Welcome::{Never, Run, Stay};
    let no_network = Some(("node.kubernetes.io/network-unavailable", "NoSchedule"));
    let pinned = |name| pod::for_node(&json!({}), name)["spec"].clone();
    #[rustfmt::skip]
    let cases = [
        ("its labels match",           json!({"nodeSelector": {"disk": "ssd"}}), None,                            Run),
        ("or do not",                  json!({"nodeSelector": {"disk": "hdd"}}), None,                            Never),
        ("affinity counts",            pinned("b"),                              None,                            Never),
        ("as does a node name",        json!({"nodeName": "b"}),                 None,                            Never),
        ("NoSchedule spares old pods", json!({}),                                Some(("k", "NoSchedule")),       Stay),
        ("NoExecute does not",         json!({}),                                Some(("k", "NoExecute")),        Never),
        ("a preference is ignored",    json!({}),                                Some(("k", "PreferNoSchedule")), Run),
        ("a lost node keeps its pod",  json!({}), Some(("node.kubernetes.io/unreachable", "NoExecute")),          Run),
        ("a pod needs a network",      json!({}),                                no_network,                      Stay),
        ("unless it has the host's",   json!({"hostNetwork": true}),             no_network,                      Run),
    ];
    for (rule, pod, taint, expected) in cases {
        assert_eq!(rules(&set(pod, &json!({}))).welcome(&node("a", taint)), expected, "{rule}");
    }
}

#[test]
fn a_pod_is_tied_to_its_node_and_never_times_out() {
    let own = json!({"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5});
    let pod = pod::for_node(&pod::prototype(&set(json!({"tolerations": [own]}), &json!({})), "h").unwrap(), "a");
    let tolerations = pod.items_at("spec.tolerations");
    assert_eq!((tolerations.len(), tolerations[0].has("tolerationSeconds")), (6, false));
    assert_eq!((pod.label(REVISION_LABEL), pod.label(pod::GENERATION_LABEL)), (Some("h"), Some("2")));
    assert_eq!(pod::node_of(&serde_json::from_str(&pod.to_string()).unwrap()), Some("a"));
}

#[test]
fn covers_and_updates_nodes() {
    let one = json!({"rollingUpdate": {"maxUnavailable": 1}});
    let half = json!({"rollingUpdate": {"maxUnavailable": "50%"}});
    let (surge, manual) = (json!({"rollingUpdate": {"maxSurge": "10%"}}), json!({"type": "OnDelete"}));
    #[rustfmt::skip]
    let cases = [
        ("each node that suits gets a pod",       &one,    "b",             "+a +c"),
        ("only NoExecute removes one",            &one,    "a b c s x",     "-x"),
        ("the oldest bound twin stays",           &one,    "ap a1 a2 b c",  "-a2 -ap"),
        ("a terminating pod is waited for",       &one,    "at b c",        ""),
        ("unless it has ended",                   &one,    "aft b c",       "+a"),
        ("a failed pod is deleted",               &one,    "af b c",        "-af"),
        ("so is one that waits for a gone node",  &one,    "a b c g gp",    "-gp"),
        ("the generation vouches for a pod",      &one,    "au b c",        ""),
        ("one node is updated at a time",         &one,    "ao bo co",      "-ao"),
        ("a share is rounded up",                 &half,   "ao bo co",      "-ao -bo"),
        ("a new pod must become available",       &one,    "a~ bo co",      ""),
        ("a missing pod uses up the budget",      &one,    "bo co",         "+a"),
        ("an old pod that is down is replaced",   &one,    "a! bo! co",     "-bo!"),
        ("OnDelete replaces nothing",             &manual, "ao bo! co",     ""),
        ("a surge creates first",                 &surge,  "ao bo co",      "+a"),
        ("and waits for the new pod",             &surge,  "ao a~ bo co",   ""),
        ("before the old one goes",               &surge,  "ao a bo co",    "+b -ao"),
        ("a node that is down surges for free",   &surge,  "ao a! bo! co",  "+b"),
        ("an unready old pod is not kept",        &surge,  "ao! a! bo co",  "-ao!"),
        ("a surge does not wait for a deletion",  &surge,  "at b c",        "+a"),
        ("a refused surge stays on its node",     &surge,  "ao af bo co",   "-af"),
    ];
    for (rule, strategy, pods, expected) in cases {
        assert_eq!(steps(&first_pass(&set(json!({}), strategy), pods).1), expected, "{rule}");
    }
}

#[test]
fn later_passes_judge_only_nodes_with_news_or_a_deadline() {
    let set = set(json!({}), &json!({"type": "OnDelete"}));
    let counts = |ledger: &Ledger| {
        let it = ledger.status(&set, 0);
        let placed = [it.desired_number_scheduled, it.current_number_scheduled, it.number_misscheduled];
        (placed, [it.updated_number_scheduled, it.number_ready, it.number_available, it.number_unavailable])
    };
    let (mut ledger, plan) = first_pass(&set, "ao b~ c! s");
    assert_eq!((counts(&ledger), plan.wait), (([3, 3, 1], [2, 2, 1, 2]), Some(Duration::from_secs(9))));

    for (news, now, expected) in [("c", NOW, [2, 3, 2, 1]), ("", NOW + 9, [2, 3, 3, 0])] {
        let judged = Cell::new(0);
        let site = |name: &str| {
            judged.set(judged.get() + 1);
            site("ao b~ c s", name)
        };
        ledger.plan(&set, names(news), &site, at(now));
        assert_eq!((judged.get(), counts(&ledger).1), (1, expected));
    }
}

#[test]
fn a_write_that_left_no_trace_is_planned_again() {
    let set = set(json!({}), &json!({}));
    let (mut ledger, _) = first_pass(&set, "a b");
    assert_eq!(steps(&ledger.plan(&set, names(""), &|name| site("a b", name), at(NOW))), "+c");
}

#[test]
fn failed_pods_are_deleted_ever_more_slowly() {
    let set = set(json!({}), &json!({}));
    let (mut ledger, _) = first_pass(&set, "af b c");
    let mut deletes =
        |after| !ledger.plan(&set, names(""), &|name| site("af b c", name), at(NOW + after)).delete.is_empty();
    assert_eq!((0..20).filter(|after| deletes(*after)).collect::<Vec<_>>(), [1, 3, 7, 15]);
}
