//! Every change to the objects that matter, in the order of the store's revisions, and the state that they add up to.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use keelson_client::{EventType, ListOptions, Resource};
use keelson_primitives::{JsonExt, time};
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::server::Admin;

const RECORDED: [Resource; 10] = [
    Resource::NODES,
    Resource::PODS,
    Resource::REPLICA_SETS,
    Resource::DEPLOYMENTS,
    Resource::namespaced("apps/v1", "statefulsets", "StatefulSet"),
    Resource::namespaced("apps/v1", "daemonsets", "DaemonSet"),
    Resource::namespaced("apps/v1", "controllerrevisions", "ControllerRevision"),
    Resource::namespaced("batch/v1", "jobs", "Job"),
    Resource::namespaced("policy/v1", "poddisruptionbudgets", "PodDisruptionBudget"),
    Resource::namespaced("scheduling.k8s.io/v1alpha2", "podgroups", "PodGroup"),
];
/// Longer than any simulation.
const WATCH_SECONDS: u32 = 86_400;

#[derive(Clone)]
pub struct Change {
    pub object: Arc<Value>,
    pub is_removal: bool,
}

/// The objects at one moment, by kind and name. All are in one namespace.
#[derive(Clone, Default)]
pub struct State(BTreeMap<(String, String), Arc<Value>>);

impl State {
    /// Returns the object's version from before the change.
    pub fn apply(&mut self, change: &Change) -> Option<Arc<Value>> {
        let key = (change.object.str_at("kind").to_owned(), change.object.name().to_owned());
        if change.is_removal { self.0.remove(&key) } else { self.0.insert(key, change.object.clone()) }
    }

    pub fn get(&self, kind: &str, name: &str) -> Option<&Value> {
        self.0.get(&(kind.to_owned(), name.to_owned())).map(|object| &**object)
    }

    pub fn all(&self) -> impl Iterator<Item = &Value> {
        self.0.values().map(|object| &**object)
    }

    pub fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |(key, _)| key.0 == kind).map(|(_, object)| &**object)
    }
}

#[derive(Clone, Default)]
pub struct History(Arc<Mutex<Record>>);

#[derive(Default)]
struct Record {
    /// By revision, each with its time.
    changes: BTreeMap<u64, (String, Change)>,
    state: State,
}

impl History {
    /// Follows the server from now on, and tells `listener` of each change.
    pub async fn record(&self, admin: &Admin, listener: impl Fn(&Change) + Clone + Send + 'static) {
        for resource in RECORDED {
            let options = ListOptions { timeout_seconds: WATCH_SECONDS, ..ListOptions::default() };
            let mut watch = admin.client().api(&resource, "").watch(&options).await.unwrap();
            let (record, listener) = (self.0.clone(), listener.clone());
            tokio::spawn(async move {
                loop {
                    let event = watch.next().await.unwrap().expect("a watch that lasts");
                    if event.kind == EventType::Bookmark {
                        continue;
                    }
                    let object: Value = serde_json::from_slice(&event.object).unwrap();
                    let revision = object.str_at("metadata.resourceVersion").parse().unwrap();
                    let change = Change { object: Arc::new(object), is_removal: event.kind == EventType::Deleted };
                    listener(&change);
                    let mut record = record.lock();
                    record.state.apply(&change);
                    record.changes.insert(revision, (time::now_micro(), change));
                }
            });
        }
    }

    pub fn changes(&self) -> Vec<Change> {
        self.0.lock().changes.values().map(|(_, change)| change.clone()).collect()
    }

    pub fn state(&self) -> State {
        self.0.lock().state.clone()
    }

    /// Writes a line of JSON for each change.
    pub fn save(&self, file: &Path) {
        let line = |(time, change): &(String, Change)| {
            json!({"time": time, "removed": change.is_removal, "object": *change.object}).to_string() + "\n"
        };
        std::fs::write(file, self.0.lock().changes.values().map(line).collect::<String>()).unwrap();
    }
}
