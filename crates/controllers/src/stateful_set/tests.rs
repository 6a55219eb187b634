//! The rules by which a StatefulSet scales, updates and keeps claims.

use std::time::Duration;

use keelson_client::Resource;
use keelson_primitives::JsonExt;
use keelson_reconcile::OwnerReference;
use keelson_reconcile::views::PodPhase;
use serde::Deserialize;
use serde_json::{Value, json};

use super::*;
use crate::history::REVISION_LABEL;
use crate::testing::{at, ready_pod};

const NOW: i64 = 1000;

fn set(spec: &Value) -> StatefulSet {
    StatefulSet::deserialize(json!({"metadata": {"name": "db", "uid": "set"}, "spec": spec})).unwrap()
}

/// Words such as `0 1n 2!`: an ordinal, then `n` new revision, `!` unready, `~` just ready, `t` terminating, `f` failed,
/// `y` just created.
fn pods(words: &str) -> BTreeMap<i64, Arc<PodView>> {
    let pod = |word: &str| {
        let mut pod = ready_pod(word);
        pod.meta.labels = [(REVISION_LABEL, if word.contains('n') { "new" } else { "old" })].into_iter().collect();
        pod.ready_since = (!word.contains(['!', 'f'])).then(|| at(if word.contains('~') { NOW - 1 } else { 0 }));
        pod.meta.deletion = word.contains('t').then(|| at(0));
        pod.meta.created = at(if word.contains('y') { NOW } else { 0 });
        pod.phase = if word.contains('f') { PodPhase::Failed } else { PodPhase::Running };
        (word[..1].parse().unwrap(), Arc::new(pod))
    };
    words.split_whitespace().map(pod).collect()
}

/// The plan as `+N` to create at the update revision, `+Nc` at the current one, and `-N` to delete.
fn steps(spec: &Value, words: &str, update: &str, by_budget: bool) -> String {
    let plan = State { set: &set(spec), pods: &pods(words), current: "old", update, now: at(NOW) }.plan(by_budget);
    let mark = |version| if version == Version::Current { "c" } else { "" };
    let created = plan.create.iter().map(|(ordinal, version)| format!("+{ordinal}{}", mark(*version)));
    created.chain(plan.delete.iter().map(|ordinal| format!("-{ordinal}"))).collect::<Vec<_>>().join(" ")
}

#[test]
fn scales() {
    let ordered = json!({"replicas": 3, "minReadySeconds": 10});
    let parallel = json!({"replicas": 3, "podManagementPolicy": "Parallel"});
    let shifted = json!({"replicas": 2, "ordinals": {"start": 4}});
    #[rustfmt::skip]
    let cases = [
        ("a settled set is left alone",        &ordered,  "0 1 2",          ""),
        ("the lowest gap is filled first",     &ordered,  "0 3",            "+1"),
        ("an unready pod blocks",              &ordered,  "0!",             ""),
        ("so does one that is just ready",     &ordered,  "0~",             ""),
        ("a terminating pod keeps its name",   &ordered,  "0t",             ""),
        ("a failed pod is deleted first",      &ordered,  "0 1f",           "-1"),
        ("but not in its first second",        &ordered,  "0 1fy",          ""),
        ("the highest pod goes first",         &ordered,  "0 1 2 3 4",      "-4"),
        ("the next waits until it has gone",   &ordered,  "0 1 2 3 4t",     ""),
        ("an unready replica blocks that",     &ordered,  "0 1! 2 3",       ""),
        ("the only broken pod may go",         &ordered,  "0 1 2 3 4!",     "-4"),
        ("one of several may not",             &ordered,  "0 1 2 3! 4!",    ""),
        ("parallel waits for nothing",         &parallel, "1f 3! 4t 5",     "+0 +2 -5 -3 -1"),
        ("ordinals begin at the start",        &shifted,  "0 1",            "+4"),
        ("pods below the start are surplus",   &shifted,  "0 1 4 5",        "-1"),
    ];
    for (rule, spec, pods, expected) in cases {
        assert_eq!(steps(spec, pods, "old", false), expected, "{rule}");
    }
    let huge = json!({"replicas": i32::MAX, "ordinals": {"start": i32::MAX}, "podManagementPolicy": "Parallel"});
    assert_eq!(steps(&huge, "", "old", false).split(' ').count(), 500);
}

#[test]
fn updates() {
    let rolling = |policy: &str, rolling: Value| json!({"replicas": 3, "podManagementPolicy": policy, "updateStrategy": {"rollingUpdate": rolling}});
    let (plain, parallel) = (rolling("OrderedReady", json!({})), rolling("Parallel", json!({})));
    let (canary, bare) = (rolling("OrderedReady", json!({"partition": 2})), rolling("OrderedReady", Value::Null));
    let (two, share) = (json!({"maxUnavailable": 2}), json!({"maxUnavailable": "10%"}));
    let (two, share) = (rolling("Parallel", two), rolling("OrderedReady", share));
    let manual = json!({"replicas": 3, "updateStrategy": {"type": "OnDelete"}});
    let shifted =
        json!({"replicas": 2, "ordinals": {"start": 4}, "updateStrategy": {"rollingUpdate": {"partition": 1}}});
    #[rustfmt::skip]
    let cases = [
        ("the highest pod goes first",          &plain,    false, "0 1 2",    "-2"),
        ("it comes back updated",               &plain,    false, "0 1",      "+2"),
        ("the next waits for it",               &parallel, false, "0 1 2n!",  ""),
        ("and then follows",                    &plain,    false, "0 1 2n",   "-1"),
        ("scaling comes first",                 &plain,    false, "0 1 2 3",  "-3"),
        ("parallel replaces a broken pod",      &parallel, false, "0! 1! 2!", "-2"),
        ("a partition stops the update",        &canary,   false, "0 1 2n",   ""),
        ("pods below it come back as they were", &canary,  false, "0 2n",     "+1c"),
        ("it counts from the first ordinal",    &shifted,  false, "5n",       "+4c"),
        ("unreached pods stand for one",        &bare,     false, "1 2n",     "+0c"),
        ("OnDelete deletes nothing",            &manual,   false, "0 1 2",    ""),
        ("but creates updated pods",            &manual,   false, "1 2",      "+0"),
        ("maxUnavailable needs its gate",       &two,      false, "0 1 2",    "-2"),
        ("with it, two go at once",             &two,      true,  "0 1 2",    "-2 -1"),
        ("pods that are down use it up",        &two,      true,  "0 1 2n!",  "-1"),
        ("as do missing and terminating ones",  &two,      true,  "0 1t",     "+2"),
        ("an outdated pod that is down is free", &two,     true,  "0! 1 2n!", "-0"),
        ("a share is at least one",             &share,    true,  "0 1 2",    "-2"),
    ];
    for (rule, spec, by_budget, pods, expected) in cases {
        assert_eq!(steps(spec, pods, "new", by_budget), expected, "{rule}");
    }
}

#[test]
fn status_counts_pods_and_ends_the_update() {
    let set = set(&json!({"replicas": 3, "minReadySeconds": 10}));
    for (words, counts, current, wait) in [
        ("0 1t 2n~", [3, 3, 2, 1, 1], "old", Some(9)),
        ("0n! 1n 2n", [3, 2, 2, 0, 3], "old", None),
        ("0n 1n 2n", [3; 5], "new", None),
    ] {
        let state = State { set: &set, pods: &pods(words), current: "old", update: "new", now: at(NOW) };
        let it = state.status();
        let found = [it.replicas, it.ready_replicas, it.available_replicas, it.current_replicas, it.updated_replicas];
        let expected = (counts, current, wait.map(Duration::from_secs));
        assert_eq!((found, it.current_revision.as_str(), state.next_change()), expected, "{words}");
    }
}

#[test]
fn an_ordinal_has_one_name_and_its_own_claims() {
    let names = ["a-b-10", "db-0", "db-01", "db-+1", "db-", "db"].map(identity::split);
    assert_eq!(names, [Some(("a-b", 10)), Some(("db", 0)), None, None, None, None]);

    let spec = json!({
        "serviceName": "peers",
        "selector": {"matchLabels": {"app": "db"}},
        "template": {"spec": {"volumes": [{"name": "tmp"}, {"name": "data", "emptyDir": {}}]}},
        "volumeClaimTemplates": [{"metadata": {"name": "data", "labels": {"a": "b"}}, "spec": {"volumeMode": "Block"}}],
    });
    let pod = set(&spec).pod(2, &Revision::default()).unwrap();
    assert_eq!((pod.name(), pod.label("apps.kubernetes.io/pod-index")), ("db-2", Some("2")));
    let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "data-db-2"}}, {"name": "tmp"}]);
    assert_eq!(pod["spec"], json!({"hostname": "db-2", "subdomain": "peers", "volumes": volumes}));
    let claim = identity::claim(&json!({"spec": spec}), 0, "data-db-2", None);
    assert_eq!(claim["metadata"]["labels"], json!({"a": "b", "app": "db"}));
    assert_eq!((claim.name(), claim.str_at("spec.volumeMode")), ("data-db-2", "Block"));
}

#[test]
fn claims_get_the_owner_that_the_policy_needs() {
    let pod = Meta { name: "db-1".into(), uid: "pod".into(), ..Meta::default() };
    let by_pod = OwnerReference::controller(&Resource::PODS, &pod);
    let by_set = OwnerReference::controller(&StatefulSet::RESOURCE, set(&json!({})).meta());
    let by_earlier_pod = OwnerReference { uid: "earlier".into(), ..by_pod.clone() };
    let by_other = OwnerReference { uid: "other".into(), controller: Some(true), ..OwnerReference::default() };
    #[rustfmt::skip]
    let cases = [
        ("retained claims have no owner",   "Retain", "Retain", true,  vec![&by_set],            Some(vec![])),
        ("the set owns what goes with it",  "Delete", "Retain", true,  vec![],                   Some(vec![&by_set])),
        ("once is enough",                  "Delete", "Delete", false, vec![&by_set],            None),
        ("a surplus pod takes its claims",  "Delete", "Delete", true,  vec![&by_set],            Some(vec![&by_pod])),
        ("and gives them up when wanted",   "Retain", "Delete", false, vec![&by_pod],            Some(vec![])),
        ("a predecessor's claim is left",   "Delete", "Delete", false, vec![&by_earlier_pod],    None),
        ("another controller wins",         "Delete", "Delete", true,  vec![&by_other, &by_set], Some(vec![&by_other])),
    ];
    for (rule, deleted, scaled, surplus, owners, expected) in cases {
        let set = set(&json!({"persistentVolumeClaimRetentionPolicy": {"whenDeleted": deleted, "whenScaled": scaled}}));
        let claim = Meta { owners: owners.into_iter().cloned().collect(), ..Meta::default() };
        let expected = expected.map(|owners| owners.into_iter().cloned().collect());
        assert_eq!(retention::rule(&set, &pod, surplus, &claim).owners, expected, "{rule}");
    }
}
