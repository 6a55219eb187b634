//! Signs the ConfigMap `cluster-info` with each bootstrap token, and deletes the tokens that have expired.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use keelson_auth::token::bootstrap::{BootstrapToken, SECRET_TYPE, expiry};
use keelson_client::{Client, DeleteOptions, ListOptions, Result};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue, drive};
use serde_json::json;

use super::view::{ConfigMap, Secret};
use crate::Context;
use crate::source::Sourced;
use crate::writes::unless_gone;

const SYSTEM: &str = "kube-system";
const PUBLIC: &str = "kube-public";
const CLUSTER_INFO: &str = "cluster-info";
const SIGNATURE_PREFIX: &str = "jws-kubeconfig-";

pub fn start_signer(context: &Context) -> BoxFuture<'static, ()> {
    let client = context.client("bootstrap-signer");
    let selection = ListOptions { field_selector: format!("metadata.name={CLUSTER_INFO}"), ..ListOptions::default() };
    let info = Cache::<Sourced<ConfigMap>>::start(&client, PUBLIC, selection, context.stop.clone());
    let (secrets, queue) = (Secret::cache(context, SYSTEM, SECRET_TYPE), WorkQueue::default());
    let (for_info, for_tokens) = (queue.clone(), queue.clone());
    info.subscribe(move |_, _| for_info.add(Key::new(PUBLIC, CLUSTER_INFO)));
    secrets.subscribe(move |_, _| for_tokens.add(Key::new(PUBLIC, CLUSTER_INFO)));
    Box::pin(drive(Signer { client, info, secrets }, queue, context.stop.clone()))
}

pub fn start_cleaner(context: &Context) -> BoxFuture<'static, ()> {
    let (secrets, queue) = (Secret::cache(context, SYSTEM, SECRET_TYPE), WorkQueue::default());
    let changed = queue.clone();
    secrets.subscribe(move |_, new| new.iter().for_each(|secret| changed.add(secret.meta().key())));
    Box::pin(drive(Cleaner { client: context.client("token-cleaner"), secrets }, queue, context.stop.clone()))
}

/// The data of `cluster-info` with the signatures of `tokens`, and no others.
fn signed<'a>(
    mut data: BTreeMap<String, String>,
    tokens: impl Iterator<Item = BootstrapToken<'a>>,
) -> BTreeMap<String, String> {
    let Some(content) = data.get("kubeconfig").cloned() else { return data };
    data.retain(|key, _| !key.starts_with(SIGNATURE_PREFIX));
    data.extend(tokens.filter_map(|token| Some((format!("{SIGNATURE_PREFIX}{}", token.id), token.sign(&content)?))));
    data
}

/// The time from the Unix second `now` until a Secret expires, if that is still to come.
fn time_left(secret: &Secret, now: i64) -> Option<Duration> {
    expiry(&secret.data).filter(|expiry| *expiry > now).map(|expiry| Duration::from_secs(expiry.abs_diff(now)))
}

struct Signer {
    client: Client,
    info: Cache<Sourced<ConfigMap>>,
    secrets: Cache<Sourced<Secret>>,
}

impl Controller for Signer {
    type Key = Key;
    const NAME: &'static str = "the bootstrap signer";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.info, &self.secrets]
    }

    async fn reconcile(&self, _: &Key, pass: &mut Pass) -> Result<()> {
        let Some(info) = self.info.get(PUBLIC, CLUSTER_INFO) else { return Ok(()) };
        let (secrets, now) = (self.secrets.in_namespace(SYSTEM), Timestamp::now().as_second());
        if let Some(soonest) = secrets.iter().filter_map(|secret| time_left(secret, now)).min() {
            pass.again_after(soonest);
        }
        let live = secrets.iter().filter(|secret| !secret.meta().is_terminating());
        let data =
            signed(info.data.clone(), live.filter_map(|it| BootstrapToken::read(&it.meta().name, &it.data, now)));
        if data == info.data {
            return Ok(());
        }
        let mut object = info.for_update()?;
        object.set_at("data", json!(data));
        let outcome = self.client.api(&ConfigMap::RESOURCE, PUBLIC).replace(CLUSTER_INFO, &object).await;
        let Some(reply) = unless_gone(outcome)? else { return Ok(()) };
        pass.wrote(&self.info, &reply).map(drop)
    }
}

struct Cleaner {
    client: Client,
    secrets: Cache<Sourced<Secret>>,
}

impl Controller for Cleaner {
    type Key = Key;
    const NAME: &'static str = "the bootstrap token cleaner";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.secrets]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(secret) = self.secrets.get(SYSTEM, &key.name) else { return Ok(()) };
        let meta = secret.meta();
        if let Some(left) = time_left(&secret, Timestamp::now().as_second()) {
            pass.again_after(left);
        } else if expiry(&secret.data).is_some() && !meta.is_terminating() {
            // The token may just have been extended.
            let options =
                DeleteOptions { resource_version: Some(meta.resource_version), ..DeleteOptions::with_uid(&meta.uid) };
            unless_gone(self.client.api(&Secret::RESOURCE, SYSTEM).delete(&key.name, &options).await)?;
            pass.deleted(&self.secrets, meta);
        }
        Ok(())
    }
}
