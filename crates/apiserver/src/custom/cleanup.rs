//! Deletes the objects of a definition that is being deleted.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use keelson_kinds::Resource;
use keelson_primitives::time::Timestamp;
use keelson_store::{Collection, Filter, Object, Op, Start, Store};

use crate::write::{Verdict, decide_deletion};

const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(200);

/// Returns once `collection` is empty. An object with finalizers is only marked, and waited for.
///
/// Objects are deleted as they are stored and without admission, so no webhook can hold this up.
pub async fn empty(store: &Store, collection: &Collection) {
    while sweep(store, collection).await.is_none() {
        tokio::time::sleep(PAUSE_AFTER_FAILURE).await;
    }
}

/// `None` if it has to start again.
async fn sweep(store: &Store, collection: &Collection) -> Option<()> {
    let mut watch = collection.watch(Filter::default(), Start::WithState).ok()?;
    while collection.count() > 0 {
        let batch = watch.next().await.ok()?;
        let current = batch.events.iter().filter_map(|it| collection.get(it.object().namespace(), it.object().name()));
        let deletions =
            current.filter(|it| !it.is_terminating()).map(|it| store.commit(vec![deletion(collection, &it)]));
        // One that lost to another write comes back with that write's event.
        let outcomes = join_all(deletions).await;
        if outcomes.iter().any(|outcome| outcome.as_ref().is_err_and(|error| !super::controller::is_race(error))) {
            return None;
        }
    }
    Some(())
}

fn deletion(collection: &Collection, stored: &Arc<Object>) -> Op {
    let mut object = stored.to_value();
    match decide_deletion(&Resource::custom(true, false, false), &mut object, None, None, Timestamp::now()) {
        Verdict::Keep => collection.update(&object, stored.revision()),
        Verdict::Remove | Verdict::MarkAndRemove => collection.delete(stored),
    }
}
