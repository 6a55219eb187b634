//! Objects that the planners' tests share.

use jiff::Timestamp;
use keelson_reconcile::Meta;
use keelson_reconcile::views::{PodPhase, PodView};

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// A pod on the node `node` that has been ready since the epoch.
pub fn ready_pod(name: &str) -> PodView {
    PodView {
        meta: Meta { name: name.into(), uid: name.into(), namespace: "ns".into(), ..Meta::default() },
        node_name: "node".into(),
        phase: PodPhase::Running,
        ready_since: Some(at(0)),
        ..PodView::default()
    }
}
