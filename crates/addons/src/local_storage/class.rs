//! Makes the class, and keeps it the default only while the user has chosen no other.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use keelson_client::{Client, DeleteOptions, Patch, Result};
use keelson_reconcile::views::StorageClassView;
use keelson_reconcile::{Cache, Caches, Controller, MetaCache, Pass, View, WorkQueue, drive};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::PROVISIONER;

const CLASS: &str = "keelson-local";
/// The label that tells our stepping aside from a user's wish for no default.
const STEPPED_ASIDE: &str = "keelson.dev/default-when-no-other";

#[derive(Debug, PartialEq)]
enum Step {
    Create { as_default: bool },
    SetDefault(bool),
    Delete,
}

/// A class that the user deletes stays away until the next start, so that they can put their own in its place.
fn plan(classes: &[Arc<StorageClassView>], is_enabled: bool, is_starting: bool) -> Option<Step> {
    let has_rival = classes.iter().any(|class| class.is_default && class.meta.name != CLASS);
    let Some(ours) = classes.iter().find(|class| class.meta.name == CLASS) else {
        return (is_enabled && is_starting).then_some(Step::Create { as_default: !has_rival });
    };
    match (ours.is_default, ours.meta.labels.contains_key(STEPPED_ASIDE)) {
        _ if ours.provisioner != PROVISIONER => None,
        _ if !is_enabled => is_starting.then_some(Step::Delete),
        (true, false) if has_rival => Some(Step::SetDefault(false)),
        (false, true) if !has_rival => Some(Step::SetDefault(true)),
        _ => None,
    }
}

struct Keeper {
    client: Client,
    classes: Cache<StorageClassView>,
    is_enabled: bool,
    is_starting: AtomicBool,
}

/// Looks after the class until `stop`. If the add-on is not enabled, removes the class that an earlier run made.
pub async fn keep_class(client: Client, caches: Caches, is_enabled: bool, stop: CancellationToken) {
    let keeper = Keeper { client, classes: caches.get(), is_enabled, is_starting: true.into() };
    let queue = WorkQueue::default();
    queue.add(CLASS);
    let changed = queue.clone();
    keeper.classes.subscribe(move |_, _| changed.add(CLASS));
    drive(keeper, queue, stop).await;
}

impl Controller for Keeper {
    type Key = &'static str;
    const NAME: &'static str = "local-storage-class";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.classes]
    }

    async fn reconcile(&self, _: &Self::Key, pass: &mut Pass) -> Result<()> {
        let (api, classes) = (self.client.api(&StorageClassView::RESOURCE, ""), self.classes.all());
        let version = classes.iter().find(|class| class.meta.name == CLASS).map(|class| class.meta.resource_version);
        match plan(&classes, self.is_enabled, self.is_starting.load(Ordering::Relaxed)) {
            Some(Step::Create { as_default }) => {
                let mut metadata =
                    json!({"name": CLASS, "annotations": {StorageClassView::IS_DEFAULT[0]: as_default.to_string()}});
                if !as_default {
                    metadata["labels"] = json!({STEPPED_ASIDE: "true"});
                }
                let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": metadata,
                    "provisioner": PROVISIONER, "reclaimPolicy": "Delete", "volumeBindingMode": "WaitForFirstConsumer"});
                pass.wrote(&self.classes, &api.create(&class).await?)?;
            }
            Some(Step::SetDefault(is_default)) => {
                let [mark, older_mark] = StorageClassView::IS_DEFAULT;
                let patch = json!({"metadata": {
                    "resourceVersion": version.map(|version| version.to_string()),
                    "annotations": {mark: is_default.to_string(), older_mark: null},
                    "labels": {STEPPED_ASIDE: (!is_default).then_some("true")},
                }});
                pass.wrote(&self.classes, &api.patch(CLASS, Patch::Merge, &patch).await?)?;
            }
            Some(Step::Delete) => {
                api.delete(CLASS, &DeleteOptions { resource_version: version, ..DeleteOptions::default() }).await?;
            }
            None => {}
        }
        self.is_starting.store(false, Ordering::Relaxed);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn class(name: &str, provisioner: &str, is_default: bool, label: &str) -> Arc<StorageClassView> {
        let annotations = json!({StorageClassView::IS_DEFAULT[0]: is_default.to_string()});
        let metadata = json!({"name": name, "annotations": annotations, "labels": {label: "true"}});
        Arc::new(serde_json::from_value(json!({"metadata": metadata, "provisioner": provisioner})).unwrap())
    }

    #[test]
    fn the_users_choice_of_default_stands() {
        let ours = |is_default, label| class(CLASS, PROVISIONER, is_default, label);
        let rival = || class("theirs", "a.io/b", true, "");
        #[rustfmt::skip]
        let cases = [
            ("new cluster",       vec![],                                   true,  true,  Some(Step::Create { as_default: true })),
            ("theirs came first", vec![rival()],                            true,  true,  Some(Step::Create { as_default: false })),
            ("deleted by them",   vec![],                                   true,  false, None),
            ("theirs came later", vec![ours(true, ""), rival()],            true,  false, Some(Step::SetDefault(false))),
            ("theirs has gone",   vec![ours(false, STEPPED_ASIDE)],         true,  false, Some(Step::SetDefault(true))),
            ("unmarked by them",  vec![ours(false, "")],                    true,  true,  None),
            ("marked by them",    vec![ours(true, STEPPED_ASIDE), rival()], true,  true,  None),
            ("turned off",        vec![ours(true, "")],                     false, true,  Some(Step::Delete)),
            ("their namesake",    vec![class(CLASS, "a.io/b", true, "")],   false, true,  None),
        ];
        for (rule, classes, is_enabled, is_starting, expected) in cases {
            assert_eq!(plan(&classes, is_enabled, is_starting), expected, "{rule}");
        }
    }
}
