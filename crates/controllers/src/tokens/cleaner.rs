//! Suspends, and later deletes, the token Secrets that old clusters made for each account and that nobody uses.

use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use keelson_auth::token::legacy::{INVALID_SINCE, LAST_USED, TRACKING};
use keelson_client::{Client, DeleteOptions, ListOptions, Patch, Resource, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue, drive};
use serde_json::{Value, json};

use super::MANAGER;
use super::view::{ACCOUNT_TOKEN_TYPE, ConfigMap, Secret, ServiceAccount};
use crate::Context;
use crate::source::Sourced;
use crate::writes::unless_gone;

const DAY: Duration = Duration::from_secs(24 * 3600);
const DEFAULT_PERIOD: Duration = Duration::from_secs(365 * DAY.as_secs());

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (secrets, accounts) = (Secret::cache(context, "", ACCOUNT_TOKEN_TYPE), context.caches.get::<ServiceAccount>());
    let queue = WorkQueue::default();
    let (changed, listed) = (queue.clone(), queue.clone());
    secrets.subscribe(move |_, new| new.iter().for_each(|secret| changed.add(secret.meta().key())));
    accounts.subscribe(move |_, new| {
        let Some(account) = new else { return };
        account.secrets.iter().for_each(|secret| listed.add(Key::new(&account.metadata.namespace, &secret.name)));
    });
    let cleaner = Cleaner {
        client: context.client("legacy-service-account-token-cleaner"),
        reader: (context.clients)(MANAGER),
        period: context.config.tokens.clean_up_period.unwrap_or(DEFAULT_PERIOD),
        secrets,
        accounts,
    };
    Box::pin(drive(cleaner, queue, context.stop.clone()))
}

/// What is known of a token's use. Days are written as in its labels.
struct History<'a> {
    created: Timestamp,
    tracked_since: &'a str,
    last_used: Option<&'a str>,
    invalid_since: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
enum Action {
    Suspend,
    Delete,
}

/// Decides about a token that must have been used after `cutoff`.
fn plan(history: &History<'_>, cutoff: Timestamp) -> Option<Action> {
    let cutoff_day = cutoff.to_zoned(TimeZone::UTC).date();
    let has_passed = |day: &str| day.parse::<Date>().ok().map(|day| day < cutoff_day);
    let is_unused = history.created < cutoff
        && has_passed(history.tracked_since)?
        && history.last_used.map_or(Some(true), has_passed)?;
    match history.invalid_since.and_then(has_passed) {
        None => is_unused.then_some(Action::Suspend),
        Some(is_overdue) => (is_unused && is_overdue).then_some(Action::Delete),
    }
}

/// Whether a pod's `spec`, or a part of it, names the Secret anywhere.
fn mentions(spec: &Value, secret: &str) -> bool {
    match spec {
        Value::Array(items) => items.iter().any(|item| mentions(item, secret)),
        Value::Object(fields) => fields.iter().any(|(field, value)| {
            let names_it = |it: &Value| it == secret || it["name"] == secret;
            let is_reference = field.starts_with("secret") || field.contains("Secret");
            (is_reference && (names_it(value) || value.items_at("").iter().any(names_it))) || mentions(value, secret)
        }),
        _ => false,
    }
}

struct Cleaner {
    client: Client,
    reader: Client,
    period: Duration,
    secrets: Cache<Sourced<Secret>>,
    accounts: Cache<ServiceAccount>,
}

impl Controller for Cleaner {
    type Key = Key;
    const NAME: &'static str = "the legacy token cleaner";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.secrets, &self.accounts]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(secret) = self.secrets.get(&key.namespace, &key.name) else { return Ok(()) };
        let (meta, account) = (secret.meta(), self.accounts.get(&key.namespace, &secret.metadata.annotations.name));
        // A Secret that a user made is not listed by its account.
        if meta.is_terminating() || !account.is_some_and(|account| secret.is_of(&account) && account.lists(&key.name)) {
            return Ok(());
        }
        pass.again_after(DAY);
        let now = Timestamp::now();
        let Some(cutoff) = now.checked_sub(self.period).ok().filter(|it| meta.created < *it) else { return Ok(()) };
        let tracking: Value = self.client.api(&ConfigMap::RESOURCE, "kube-system").get(TRACKING).await?.json()?;
        let history = History {
            created: meta.created,
            tracked_since: tracking.str_at("data.since"),
            last_used: meta.labels.get(LAST_USED),
            invalid_since: meta.labels.get(INVALID_SINCE),
        };
        let Some(action) = plan(&history, cutoff) else { return Ok(()) };
        let pods: Value =
            self.reader.api(&Resource::PODS, &key.namespace).list(&ListOptions::default()).await?.json()?;
        if pods.items_at("items").iter().any(|pod| mentions(pod.at("spec"), &key.name)) {
            return Ok(());
        }

        // Both writes fail if the token has just been used.
        let (api, revision) = (self.client.api(&Secret::RESOURCE, &key.namespace), meta.resource_version);
        if action == Action::Delete {
            let options = DeleteOptions { resource_version: Some(revision), ..DeleteOptions::with_uid(&meta.uid) };
            unless_gone(api.delete(&key.name, &options).await)?;
            pass.deleted(&self.secrets, meta);
            return Ok(());
        }
        let labels = json!({INVALID_SINCE: now.strftime("%F").to_string()});
        let patch = json!({"metadata": {"resourceVersion": revision.to_string(), "labels": labels}});
        let Some(reply) = unless_gone(api.patch(&key.name, Patch::Merge, &patch).await)? else { return Ok(()) };
        pass.wrote(&self.secrets, &reply).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::at;

    #[test]
    fn an_unused_token_is_suspended_for_a_period_before_it_goes() {
        let (old, recent, cutoff) = ("1970-01-09", "1970-01-10", 9 * 24 * 3600 + 60);
        #[rustfmt::skip]
        let cases = [
            ("never used",             0,      old,    None,         None,         Some(Action::Suspend)),
            ("used long ago",          0,      old,    Some(old),    None,         Some(Action::Suspend)),
            ("used lately",            0,      old,    Some(recent), None,         None),
            ("an unreadable day",      0,      old,    Some("x"),    None,         None),
            ("made lately",            cutoff, old,    None,         None,         None),
            ("not tracked for long",   0,      recent, None,         None,         None),
            ("suspended lately",       0,      old,    None,         Some(recent), None),
            ("suspended long ago",     0,      old,    None,         Some(old),    Some(Action::Delete)),
            ("tried while suspended",  0,      old,    Some(recent), Some(old),    None),
        ];
        for (rule, created, tracked_since, last_used, invalid_since, expected) in cases {
            let history = History { created: at(created), tracked_since, last_used, invalid_since };
            assert_eq!(plan(&history, at(cutoff)), expected, "{rule}");
        }
    }

    #[test]
    fn every_way_to_use_a_secret_counts() {
        let cases = [
            (json!({"volumes": [{"secret": {"secretName": "a"}}]}), true),
            (json!({"volumes": [{"projected": {"sources": [{"secret": {"name": "a"}}]}}]}), true),
            (json!({"containers": [{"env": [{"valueFrom": {"secretKeyRef": {"name": "a"}}}]}]}), true),
            (json!({"imagePullSecrets": [{"name": "a"}]}), true),
            (json!({"volumes": [{"name": "a", "secret": {"secretName": "b"}}]}), false),
        ];
        for (spec, expected) in cases {
            assert_eq!(mentions(&spec, "a"), expected, "{spec}");
        }
    }
}
