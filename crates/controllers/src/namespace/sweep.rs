//! Empties one resource in a namespace, and waits for what does not go at once.

use std::time::Duration;

use keelson_client::{Api, DeleteOptions, Error, EventType, ListOptions, Propagation, Result, ServedResource};
use keelson_reconcile::{Meta, MetadataOnly};
use serde::Deserialize;

use crate::writes::{send_all, unless_gone};

/// While objects go one by one, the namespace's conditions are refreshed at most this often.
const REFRESH: Duration = Duration::from_secs(1);
/// A list that hangs, on a webhook or an extension server, is reported after this long and frees its worker.
const LIST_PATIENCE: Duration = Duration::from_secs(10);

/// The objects of one resource that a namespace holds.
#[derive(Default)]
pub struct Content {
    pub objects: Vec<Meta>,
    revision: u64,
}

/// Deletes what the namespace holds of a resource, and returns what is still there.
pub async fn sweep(api: &Api, served: &ServedResource) -> Result<Content> {
    let content = list(api).await?;
    let live: Vec<_> = content.objects.iter().filter(|object| !object.is_terminating()).collect();
    if live.is_empty() {
        return Ok(content);
    }
    // Some kinds orphan by default, which would only add a finalizer to wait for.
    let options = DeleteOptions { propagation: Some(Propagation::Background), ..DeleteOptions::default() };
    let requests = if served.allows(&["deletecollection"]) {
        vec![api.delete_collection(&ListOptions::default(), &options)]
    } else {
        live.iter().map(|object| api.delete(&object.name, &options)).collect()
    };
    for outcome in send_all(requests).await {
        unless_gone(outcome)?;
    }
    list(api).await
}

async fn list(api: &Api) -> Result<Content> {
    #[derive(Deserialize)]
    struct List {
        metadata: Meta,
        items: Option<Vec<MetadataOnly>>,
    }

    let late = |_| Error::Request(format!("no answer to a list within {} s", LIST_PATIENCE.as_secs()));
    let reply = tokio::time::timeout(LIST_PATIENCE, api.list(&ListOptions::default())).await.map_err(late)?;
    let Some(reply) = unless_gone(reply)? else { return Ok(Content::default()) };
    let List { metadata, items } = reply.json()?;
    let objects = items.into_iter().flatten().map(|item| item.meta).collect();
    Ok(Content { objects, revision: metadata.resource_version })
}

/// Returns as soon as all of `content` is gone, or a little after some of it changed.
pub async fn changed(api: Api, content: Content) {
    let watched = async {
        let mut watch =
            api.watch(&ListOptions { resource_version: content.revision.to_string(), ..Default::default() }).await?;
        let mut remaining = content.objects.len();
        let mut refresh_at = None;
        while remaining > 0 {
            let event = match refresh_at {
                Some(deadline) => tokio::time::timeout_at(deadline, watch.next()).await.unwrap_or(Ok(None)),
                None => watch.next().await,
            };
            match event?.map(|event| event.kind) {
                None => break,
                Some(EventType::Bookmark) => continue,
                Some(EventType::Deleted) => remaining -= 1,
                Some(EventType::Added | EventType::Modified) => {}
            }
            refresh_at.get_or_insert_with(|| tokio::time::Instant::now() + REFRESH);
        }
        Result::<_>::Ok(remaining == 0 || refresh_at.is_some())
    };
    // A resource that cannot be watched has to be looked at again.
    if !watched.await.unwrap_or(false) {
        tokio::time::sleep(REFRESH).await;
    }
}
