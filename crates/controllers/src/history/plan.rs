//! Decides which revision records a workload's template, and which old ones can go.

use std::sync::Arc;

use keelson_reconcile::{Meta, OwnerReference};

use super::{Revision, Versioned};

/// Leaves room for the hash within the longest name.
const LONGEST_PREFIX: usize = 223;

/// A workload's revisions.
#[derive(Debug)]
pub struct History {
    /// The record of the present template.
    pub latest: Arc<Revision>,
    /// The others, oldest first.
    pub earlier: Vec<Arc<Revision>>,
    /// For `status.collisionCount`.
    pub collisions: i32,
}

/// What makes [`History::latest`] true of the server.
#[derive(Debug, PartialEq)]
pub enum Write {
    Create,
    /// A rollback: an earlier revision becomes the latest.
    Renumber,
}

/// The history that `set` should have, given the revisions that it `owns` and a look-up of any revision by name.
pub fn plan<S: Versioned>(
    set: &S,
    mut owned: Vec<Arc<Revision>>,
    named: &dyn Fn(&str) -> Option<Arc<Revision>>,
) -> (History, Option<Write>) {
    let (template, mut collisions) = (set.template(), set.collisions());
    owned.sort_by(|a, b| (a.number, a.meta.created, &a.meta.name).cmp(&(b.number, b.meta.created, &b.meta.name)));
    let others = owned.iter().filter(|revision| !revision.records(template));
    let number = others.map(|revision| revision.number).max().unwrap_or(0).saturating_add(1);

    let (latest, write) = match owned.iter().rposition(|revision| revision.records(template)) {
        Some(position) => match owned.remove(position) {
            latest if latest.number >= number => (latest, None),
            earlier => (Arc::new(Revision { number, ..(*earlier).clone() }), Some(Write::Renumber)),
        },
        None => loop {
            let hash = template.hash((collisions > 0).then_some(collisions));
            let prefix: String = set.meta().name.chars().take(LONGEST_PREFIX).collect();
            let name = format!("{prefix}-{hash}");
            match named(&name) {
                // A deleted set of the same name left it. Ours is made once it has been collected.
                Some(left) if left.records(template) => break (left, None),
                Some(_) => collisions = collisions.wrapping_add(1).max(1),
                None => {
                    let labels = template.labels.iter().filter(|(key, _)| *key != S::HASH_LABEL);
                    let meta = Meta {
                        name: name.into(),
                        labels: labels.chain([(S::HASH_LABEL, hash.as_str())]).collect(),
                        owners: [OwnerReference::controller(&S::RESOURCE, set.meta())].into(),
                        ..Meta::default()
                    };
                    break (Arc::new(Revision { meta, number, template: Some(template.clone()) }), Some(Write::Create));
                }
            }
        },
    };
    (History { latest, earlier: owned, collisions }, write)
}

impl History {
    /// The oldest revisions that are beyond `limit`. Those `in_use` are kept, and do not count.
    pub fn surplus(&self, limit: i32, in_use: &dyn Fn(&Revision) -> bool) -> Vec<Arc<Revision>> {
        let limit = usize::try_from(limit).unwrap_or(usize::MAX);
        if self.earlier.len() <= limit {
            return Vec::new();
        }
        let mut unused: Vec<_> = self.earlier.iter().filter(|revision| !in_use(revision)).cloned().collect();
        unused.truncate(unused.len().saturating_sub(limit));
        unused.retain(|revision| !revision.meta.is_terminating());
        unused
    }
}
