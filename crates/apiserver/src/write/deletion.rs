//! Decides what a delete does to an object: grace periods, finalizers and the termination of namespaces.

use keelson_kinds::{Propagation, Resource};
use keelson_primitives::JsonExt;
use keelson_primitives::time::{self, SignedDuration, Timestamp};
use serde_json::Value;

use super::delete_options::Policy;

const DEADLINE: &str = "metadata.deletionTimestamp";
const GRACE: &str = "metadata.deletionGracePeriodSeconds";
const FINALIZERS: &str = "metadata.finalizers";
const ORPHAN: &str = "orphan";
const FOREGROUND: &str = "foregroundDeletion";

/// What to do with the object that [`decide`] has edited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Store it. Whoever holds it back removes it later.
    Keep,
    Remove,
    /// Store it and remove it at once, so that watchers learn that its grace period was cut to nothing.
    MarkAndRemove,
}

pub fn decide(
    resource: &Resource,
    object: &mut Value,
    policy: Option<Policy>,
    requested_grace: Option<i64>,
    now: Timestamp,
) -> Verdict {
    if is_namespace(resource) && !object.has(DEADLINE) {
        object.set_at(DEADLINE, time::format(now));
        object.set_at("status.phase", "Terminating");
        set_collector_finalizers(resource, object, policy);
        return Verdict::Keep;
    }
    if holds_content(resource, object) {
        return Verdict::Keep;
    }
    let granted = object.int_at(GRACE);
    let grace = match object.has(DEADLINE) {
        false => resource.strategy.grace_period_seconds(object, requested_grace),
        true if granted == 0 => None,
        // A running grace period can only be shortened.
        true => match requested_grace {
            Some(seconds) if seconds < granted => Some(seconds),
            _ => return Verdict::Keep,
        },
    };
    set_collector_finalizers(resource, object, policy);
    let is_held = object.has(FINALIZERS);
    if grace.is_none() && !is_held {
        return Verdict::Remove;
    }
    mark(object, grace.unwrap_or(0), now);
    if is_held || object.int_at(GRACE) > 0 { Verdict::Keep } else { Verdict::MarkAndRemove }
}

/// Whether an update from `old` to `new` takes away the last thing that a finished deletion waited for.
pub fn is_released(resource: &Resource, new: &Value, old: &Value) -> bool {
    old.has(DEADLINE) && old.int_at(GRACE) == 0 && !new.has(FINALIZERS) && !holds_content(resource, new)
}

fn is_namespace(resource: &Resource) -> bool {
    resource.group.is_empty() && resource.plural == "namespaces"
}

/// Whether this is a namespace that its controller has not yet emptied.
fn holds_content(resource: &Resource, object: &Value) -> bool {
    is_namespace(resource) && object.has("spec.finalizers")
}

/// Sets the deadline to `grace` seconds after the first request to delete.
fn mark(object: &mut Value, mut grace: i64, now: Timestamp) {
    let shifted = |time: Timestamp, seconds| time.saturating_add(SignedDuration::from_secs(seconds)).unwrap_or(time);
    let granted = object.int_at(GRACE);
    let deadline = match time::parse(object.str_at(DEADLINE)) {
        None => {
            if let Some(generation) = object.i64_at("metadata.generation") {
                object.set_at("metadata.generation", generation.saturating_add(1));
            }
            shifted(now, grace)
        }
        Some(deadline) if granted == 0 => deadline.min(now),
        Some(deadline) => {
            let sooner = shifted(deadline, grace.saturating_sub(granted));
            if sooner < now {
                // The time is up, but only a period of zero means that the object may go without its node's word.
                grace = grace.min(1);
            }
            sooner.max(now)
        }
    };
    object.set_at(DEADLINE, time::format(deadline));
    object.set_at(GRACE, grace);
}

/// Leaves the finalizer that tells the garbage collector the policy, and takes away the one that contradicts it.
fn set_collector_finalizers(resource: &Resource, object: &mut Value, policy: Option<Policy>) {
    let present =
        object.strings_at(FINALIZERS).find_map(|name| [ORPHAN, FOREGROUND].into_iter().find(|it| *it == name));
    let wanted = match (resource.default_propagation, policy) {
        (Propagation::Unsupported, _) | (_, Some(Policy::Background)) => None,
        (_, Some(Policy::Orphan)) => Some(ORPHAN),
        (_, Some(Policy::Foreground)) => Some(FOREGROUND),
        (Propagation::Orphan, None) => present.or(Some(ORPHAN)),
        (Propagation::Background, None) => present,
    };
    let finalizers = object.ensure_array(FINALIZERS);
    finalizers.retain(|name| (name != ORPHAN && name != FOREGROUND) || name.as_str() == wanted);
    if let Some(wanted) = wanted.filter(|wanted| finalizers.iter().all(|name| name != wanted)) {
        finalizers.push(wanted.into());
    }
    if finalizers.is_empty() {
        object.remove_at(FINALIZERS);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::Verdict::{Keep, MarkAndRemove, Remove};
    use super::*;

    fn at(seconds: i64) -> String {
        time::format(Timestamp::from_second(seconds).unwrap())
    }

    #[test]
    fn a_grace_period_starts_once_and_only_shrinks() {
        let pods = keelson_kinds::find("", "v1", "pods").unwrap();
        let running = json!({"metadata": {}, "spec": {"nodeName": "a", "terminationGracePeriodSeconds": 30}});
        let ending = json!({"metadata": {"deletionTimestamp": at(120), "deletionGracePeriodSeconds": 30}});
        let held = json!({"metadata": {"finalizers": ["a.b/c"]}});
        #[rustfmt::skip]
        let cases = [
            ("the pod's own period",  &running, None,     (Keep, 130, 30)),
            ("a requested period",    &running, Some(5),  (Keep, 105, 5)),
            ("forced",                &running, Some(0),  (MarkAndRemove, 100, 0)),
            ("not lengthened",        &ending,  Some(60), (Keep, 120, 30)),
            ("shortened from start",  &ending,  Some(20), (Keep, 110, 20)),
            ("already past",          &ending,  Some(5),  (Keep, 100, 1)),
            ("confirmed by its node", &ending,  Some(0),  (MarkAndRemove, 100, 0)),
            ("held by a finalizer",   &held,    Some(0),  (Keep, 100, 0)),
        ];
        for (case, pod, requested, (verdict, deadline, grace)) in cases {
            let mut pod = pod.clone();
            let decided = decide(pods, &mut pod, None, requested, Timestamp::from_second(100).unwrap());
            assert_eq!((decided, pod.str_at(DEADLINE), pod.int_at(GRACE)), (verdict, &*at(deadline), grace), "{case}");
        }
    }

    #[test]
    fn the_policy_becomes_a_finalizer() {
        let secrets = keelson_kinds::find("", "v1", "secrets").unwrap();
        #[rustfmt::skip]
        let cases = [
            ("none by default",     json!(null),       None,                     Remove, json!(null)),
            ("orphan",              json!(["a.b/c"]),  Some(Policy::Orphan),     Keep,   json!(["a.b/c", ORPHAN])),
            ("the request decides", json!([ORPHAN]),   Some(Policy::Foreground), Keep,   json!([FOREGROUND])),
            ("else the object",     json!([ORPHAN]),   None,                     Keep,   json!([ORPHAN])),
            ("background clears",   json!([ORPHAN]),   Some(Policy::Background), Remove, json!(null)),
        ];
        for (case, before, policy, verdict, after) in cases {
            let mut secret = json!({"metadata": {"finalizers": before}});
            let decided = decide(secrets, &mut secret, policy, None, Timestamp::UNIX_EPOCH);
            assert_eq!((decided, secret.at(FINALIZERS)), (verdict, &after), "{case}");
        }
    }
}
