//! Commits the growth of a namespace's quotas together with the object that causes it.
//!
//! So a write that fails charges nothing, and of two that race for the last unit one loses its compare-and-swap.

use std::hash::{DefaultHasher, Hash, Hasher};

use keelson_admission::quota;
use keelson_primitives::{JsonExt, Status};
use keelson_store::Op;
use serde_json::Value;
use tokio::sync::{Mutex, MutexGuard};

use super::subject::{Subject, operation};
use crate::read::parse_revision;

/// Lines up the writes that charge one namespace, which would otherwise all lose to the first and start again.
#[derive(Default)]
pub struct QuotaTurns([Mutex<()>; 32]);

impl QuotaTurns {
    async fn take(&self, namespace: &str) -> MutexGuard<'_, ()> {
        let mut hasher = DefaultHasher::new();
        namespace.hash(&mut hasher);
        self.0[hasher.finish() as usize % self.0.len()].lock().await
    }
}

/// Refuses `object` if it exceeds a quota. Returns the writes to commit with it, and a turn to hold until then.
pub async fn charge<'a>(
    subject: &Subject<'a>,
    object: &Value,
    old: Option<&Value>,
) -> Result<(Vec<Op>, Option<MutexGuard<'a, ()>>), Status> {
    let (call, dry_run) = (subject.call, subject.options.dry_run);
    let request = call.admission(operation(old), object.name(), old, dry_run);
    if !call.server.admission.charges_quota() || quota::charge(&request, object)?.is_empty() || dry_run {
        return Ok((Vec::new(), None));
    }
    let turn = call.server.quota_turns.take(request.namespace).await;
    let quotas = &call.server.registry.builtin("resourcequotas").collection;
    let update = |quota: &Value| {
        let read_at = parse_revision(quota.str_at("metadata.resourceVersion"))?;
        Ok(quotas.update(quota, read_at.ok_or_else(|| Status::internal("a stored quota has no resourceVersion"))?))
    };
    let writes: Result<_, Status> = quota::charge(&request, object)?.iter().map(update).collect();
    Ok((writes?, Some(turn)))
}
