//! What the watcher of a custom resource sees of a change to the stored objects.

use std::sync::Arc;

use keelson_primitives::{FieldSelector, Status};
use keelson_store::{Event, EventKind, Object};

use crate::custom::Custom;

/// An event as one watcher gets it.
pub struct Seen {
    pub kind: EventKind,
    pub object: Arc<Object>,
}

/// For each event what is sent, if anything. An object that comes to match `fields`, or ceases to, is added or deleted.
pub async fn seen(
    custom: &Custom,
    fields: Option<&FieldSelector>,
    events: &[Event],
) -> Result<Vec<Option<Seen>>, Status> {
    let objects = shown(custom, events).await?;
    let all = events.iter().zip(objects).map(|(event, object)| Seen { kind: event.kind(), object });
    let Some(fields) = fields else { return Ok(all.map(Some).collect()) };

    let mut earlier: Vec<_> = events.iter().filter_map(Event::previous).cloned().collect();
    custom.present(&mut earlier).await?;
    let mut earlier = earlier.into_iter();
    let filter = |Seen { kind, object }| {
        let is_selected = Custom::selects(fields, &object);
        if kind != EventKind::Modified {
            return is_selected.then_some(Seen { kind, object });
        }
        match (earlier.next().filter(|before| Custom::selects(fields, before)), is_selected) {
            (None, false) => None,
            (None, true) => Some(Seen { kind: EventKind::Added, object }),
            (Some(_), true) => Some(Seen { kind, object }),
            (Some(before), false) => {
                Some(Seen { kind: EventKind::Deleted, object: Arc::new(before.restamped(object.revision())) })
            }
        }
    };
    Ok(all.map(filter).collect())
}

/// The first watcher to reach an event converts it, with the rest of its batch. The others wait, and share the results.
async fn shown(custom: &Custom, events: &[Event]) -> Result<Vec<Arc<Object>>, Status> {
    let views: Vec<_> = events.iter().map(|event| event.view(custom.stamp())).collect();
    let mut shown = Vec::with_capacity(events.len());
    for (at, view) in views.iter().enumerate() {
        let convert_rest = || async {
            let mut objects: Vec<_> = events[at..].iter().map(|event| event.object().clone()).collect();
            custom.present(&mut objects).await?;
            views[at + 1..].iter().zip(objects.drain(1..)).for_each(|(view, object)| _ = view.set(object));
            Ok::<_, Status>(objects.swap_remove(0))
        };
        shown.push(view.get_or_try_init(convert_rest).await?.clone());
    }
    Ok(shown)
}
