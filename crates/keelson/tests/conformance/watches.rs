//! What a watch delivers, from where, and in which order.

use keelson_e2e::{Events, Scene};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::fixtures::api_server;

fn version(object: &Value) -> &str {
    object.str_at("metadata.resourceVersion")
}

/// Watches the ConfigMaps whose label `set` is among `sets`, after the version of `start`.
fn watch(scene: &Scene, sets: &str, start: &Value) -> Events {
    let query = format!("configmaps?watch=true&labelSelector=set+in+({sets})&resourceVersion={}", version(start));
    scene.api.call("GET", &scene.core(&query)).events()
}

fn now(scene: &Scene) -> Value {
    scene.api.get(&scene.core("configmaps"))
}

fn create(scene: &Scene, name: &str, set: &str) -> Value {
    scene.create(&scene.core("configmaps"), &json!({"metadata": {"name": name, "labels": {"set": set}}}))
}

fn write(scene: &Scene, name: &str, set: &str, value: &str) -> Value {
    let change = json!({"metadata": {"labels": {"set": set}}, "data": {"key": value}});
    scene.api.patch(&scene.core(&format!("configmaps/{name}")), &change)
}

fn delete(scene: &Scene, name: &str) {
    scene.api.delete(&scene.core(&format!("configmaps/{name}")));
}

/// The very next events must be of these types, and show these objects.
#[track_caller]
fn assert_next(events: &mut Events, expected: &[(&str, &Value)]) {
    for (kind, object) in expected {
        let event = events.next().expect("an event");
        assert_eq!(event["type"], *kind, "{event}");
        // A deletion shows the last state, under a later version.
        let compared = if *kind == "DELETED" { &["metadata.uid", "metadata.labels", "data"][..] } else { &[""] };
        for path in compared {
            assert_eq!(event["object"].at(path), object.at(path));
        }
    }
}

/// Covers: should observe add, update, and delete watch notifications on configmaps
#[test]
fn each_watcher_sees_only_what_it_selects() {
    let scene = api_server();
    let start = now(&scene);
    let [mut only_a, mut only_b, mut both] = ["a", "b", "a,b"].map(|sets| watch(&scene, sets, &start));
    // The second round shows that nothing of the first was left over.
    for _ in 0..2 {
        for (set, own) in [("a", &mut only_a), ("b", &mut only_b)] {
            let (added, changed) = (create(&scene, set, set), write(&scene, set, set, "one"));
            delete(&scene, set);
            for events in [own, &mut both] {
                assert_next(events, &[("ADDED", &added), ("MODIFIED", &changed), ("DELETED", &changed)]);
            }
        }
    }
}

/// Covers: should be able to start watching from a specific resource version
#[test]
fn a_watch_starts_after_a_past_version() {
    let scene = api_server();
    create(&scene, "map", "a");
    let [first, second] = ["one", "two"].map(|value| write(&scene, "map", "a", value));
    delete(&scene, "map");
    assert_next(&mut watch(&scene, "a", &first), &[("MODIFIED", &second), ("DELETED", &second)]);
}

/// Covers: should be able to restart watching from the last resource version observed by the previous watch
#[test]
fn a_watch_resumes_where_another_ended() {
    let scene = api_server();
    let events = watch(&scene, "a", &now(&scene));
    create(&scene, "map", "a");
    let first = write(&scene, "map", "a", "one");
    let last_seen = events.take(2).last().expect("events");
    assert_eq!(last_seen["object"], first);
    let missed = write(&scene, "map", "a", "two");
    let mut events = watch(&scene, "a", &last_seen["object"]);
    delete(&scene, "map");
    assert_next(&mut events, &[("MODIFIED", &missed), ("DELETED", &missed)]);
}

/// Covers: should observe an object deletion if it stops meeting the requirements of the selector
#[test]
fn leaving_the_selector_looks_like_a_deletion() {
    let scene = api_server();
    let mut events = watch(&scene, "a", &now(&scene));
    let (added, changed) = (create(&scene, "map", "a"), write(&scene, "map", "a", "one"));
    write(&scene, "map", "b", "one");
    assert_next(&mut events, &[("ADDED", &added), ("MODIFIED", &changed), ("DELETED", &changed)]);
    write(&scene, "map", "b", "unseen");
    let [back, last] = ["two", "three"].map(|value| write(&scene, "map", "a", value));
    delete(&scene, "map");
    assert_next(&mut events, &[("ADDED", &back), ("MODIFIED", &last), ("DELETED", &last)]);
}

/// Covers: should receive events on concurrent watches in same order
#[test]
fn concurrent_watches_agree_on_the_order() {
    const WRITERS: usize = 3;
    const ROUNDS: usize = 8;
    const WRITES_PER_ROUND: usize = 3;
    let scene = api_server();
    let (api, maps) = (&scene.api, &scene.core("configmaps"));
    let mut watches = vec![watch(&scene, "a", &now(&scene))];
    std::thread::scope(|threads| {
        for writer in 0..WRITERS {
            threads.spawn(move || {
                let (name, path) = (writer.to_string(), format!("{maps}/{writer}"));
                for _ in 0..ROUNDS {
                    api.create(maps, &json!({"metadata": {"name": name, "labels": {"set": "a"}}}));
                    api.patch(&path, &json!({"data": {"key": "one"}}));
                    api.delete(&path);
                }
            });
        }
        for _ in 0..WRITERS * ROUNDS * WRITES_PER_ROUND {
            let seen: Vec<_> = watches.iter_mut().map(|events| events.next().expect("an event")).collect();
            assert!(seen.iter().all(|event| *event == seen[0]), "{seen:?}");
            watches.push(watch(&scene, "a", &seen[0]["object"]));
        }
    });
}
