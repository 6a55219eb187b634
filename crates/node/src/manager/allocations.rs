//! Grants resizes as far as the node has room, and remembers what it granted.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;
use std::{fs, io};

use crate::context::{Context, blocking};
use crate::lifecycle::recover;
use crate::pod::Pod;
use crate::pod::allocation::Allocation;
use crate::pod::status::Waiting;
use crate::resources::resize;
use crate::worker::{Inheritance, Message};

/// The API's pods by uid.
#[derive(Default)]
pub struct Allocations(HashMap<String, Entry>);

struct Entry {
    /// As the API has it, and since when it has asked for these resources.
    wanted: Arc<Pod>,
    since: Instant,
    /// As its worker has it.
    granted: Arc<Pod>,
}

impl Allocations {
    /// Takes in a pod that has no worker yet, and returns it with the resources that it has had so far.
    pub fn add(&mut self, context: &Context, wanted: Arc<Pod>, inheritance: Option<&mut Inheritance>) -> Arc<Pod> {
        let granted = match inheritance {
            Some(inheritance) => {
                let stored = fs::read(file(context, &wanted)).ok().and_then(|text| serde_json::from_slice(&text).ok());
                inheritance.resized = stored.is_some();
                let earlier = stored.unwrap_or_else(|| recover::allocation(&wanted, &inheritance.containers));
                hold_at(&wanted, &earlier, None)
            }
            None => wanted.clone(),
        };
        let entry = Entry { wanted, since: Instant::now(), granted: granted.clone() };
        self.0.insert(granted.metadata.uid.to_string(), entry);
        granted
    }

    pub fn contains(&self, uid: &str) -> bool {
        self.0.contains_key(uid)
    }

    pub fn remove(&mut self, uid: &str) {
        self.0.remove(uid);
    }

    /// Hands a new version of a pod to its worker.
    pub async fn update(&mut self, context: &Context, wanted: Arc<Pod>) {
        let uid = wanted.metadata.uid.to_string();
        let Some(entry) = self.0.get_mut(&uid) else { return };
        if wanted.allocation() != entry.wanted.allocation() {
            entry.since = Instant::now();
        }
        entry.wanted = wanted;
        self.settle(context, &uid).await;
    }

    /// Tries each resize that waits, the most important pod's first and then the oldest.
    pub async fn retry(&mut self, context: &Context) {
        let waiting = self.0.iter().filter(|(_, entry)| !Arc::ptr_eq(&entry.wanted, &entry.granted));
        let mut waiting: Vec<_> =
            waiting.map(|(uid, entry)| (Reverse(entry.wanted.needs.priority), entry.since, uid.clone())).collect();
        waiting.sort();
        for (.., uid) in waiting {
            self.settle(context, &uid).await;
        }
    }

    async fn settle(&mut self, context: &Context, uid: &str) {
        let Some(Entry { wanted, granted, .. }) = self.0.get(uid) else { return };
        let held = granted.allocation();
        let next = if wanted.allocation() == held {
            wanted.clone()
        } else if wanted.is_deleted() || wanted.status.phase.is_terminal() {
            hold_at(wanted, &held, None)
        } else {
            match self.grant(context, wanted, granted).await {
                Ok(()) => wanted.clone(),
                Err(why) => hold_at(wanted, &held, Some(why)),
            }
        };
        context.tell(uid, Message::Changed(next.clone()));
        self.0.entry(uid.to_owned()).and_modify(|entry| entry.granted = next);
    }

    async fn grant(&self, context: &Context, wanted: &Pod, granted: &Pod) -> Result<(), Waiting> {
        let node = context.record.get().and_then(|record| record.get("", &context.config.name));
        let node = node.ok_or_else(|| Waiting::new("Deferred", "the node is not registered"))?;
        let snapshots = context.snapshots();
        let others = snapshots.iter().filter(|it| it.holds_resources && it.pod.metadata.uid != wanted.metadata.uid);
        // A worker may not have heard yet of what it was just granted.
        let others = others.map(|it| self.0.get(&*it.pod.metadata.uid).map_or(&*it.pod, |entry| &entry.granted));
        if let Some(why) = resize::objection(wanted, granted, &node, others) {
            return Err(why);
        }
        let (path, allocation) = (file(context, wanted), wanted.allocation());
        let stored = blocking(move || store(path, &allocation)).await;
        stored.map_err(|error| Waiting::new("Deferred", format!("cannot record the allocation: {error}")))
    }
}

/// `pod` with the resources of `allocation`.
fn hold_at(pod: &Arc<Pod>, allocation: &Allocation, why: Option<Waiting>) -> Arc<Pod> {
    if pod.allocation() == *allocation {
        return pod.clone();
    }
    pod.with_allocation(allocation).map_or_else(|_| pod.clone(), |held| Arc::new(Pod { resize_pending: why, ..held }))
}

/// Only a pod that has been resized has one; the others' containers say what they were given.
fn file(context: &Context, pod: &Pod) -> PathBuf {
    context.pod_dir(&pod.metadata.uid).root().join("allocation.json")
}

fn store(path: PathBuf, allocation: &Allocation) -> io::Result<()> {
    let draft = path.with_extension("new");
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(&draft, serde_json::to_vec(allocation)?)?;
    fs::rename(draft, path)
}
