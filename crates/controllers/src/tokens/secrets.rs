//! Fills in the token Secrets that users create, and deletes them when their service account goes.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use keelson_auth::token::legacy::LegacyClaims;
use keelson_auth::token::{ObjectRef, SigningKey};
use keelson_client::{Client, DeleteOptions, Error, Result};
use keelson_primitives::{GIT_VERSION, JsonExt};
use keelson_reconcile::{Cache, Controller, Key, MetaCache, Pass, View, WorkQueue, drive};
use serde_json::Value;

use super::MANAGER;
use super::view::{ACCOUNT_TOKEN_TYPE, Secret, ServiceAccount};
use crate::Context;
use crate::source::Sourced;
use crate::writes::unless_gone;

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (secrets, accounts) = (Secret::cache(context, "", ACCOUNT_TOKEN_TYPE), context.caches.get::<ServiceAccount>());
    let queue = WorkQueue::default();
    let (changed, orphaned, owned) = (queue.clone(), queue.clone(), secrets.clone());
    secrets.subscribe(move |old, new| new.or(old).into_iter().for_each(|secret| changed.add(secret.meta().key())));
    accounts.subscribe(move |old, new| {
        if let Some(gone) = old.filter(|old| new.is_none_or(|new| new.metadata.uid != old.metadata.uid)) {
            let of_account = owned.in_namespace(&gone.metadata.namespace).into_iter().filter(|it| it.is_of(gone));
            of_account.for_each(|secret| orphaned.add(secret.meta().key()));
        }
    });
    let controller = Tokens {
        client: (context.clients)(MANAGER).with_user_agent(&format!("kube-controller-manager/{GIT_VERSION} tokens")),
        key: context.config.tokens.key.clone(),
        root_ca: context.config.root_ca.clone(),
        secrets,
        accounts,
    };
    Box::pin(drive(controller, queue, context.stop.clone()))
}

struct Tokens {
    client: Client,
    key: Option<Arc<SigningKey>>,
    root_ca: String,
    secrets: Cache<Sourced<Secret>>,
    accounts: Cache<ServiceAccount>,
}

impl Controller for Tokens {
    type Key = Key;
    const NAME: &'static str = "the token controller";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.secrets, &self.accounts]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(secret) = self.secrets.get(&key.namespace, &key.name) else { return self.unlist(key).await };
        if secret.meta().is_terminating() {
            return Ok(());
        }
        let api = self.client.api(&Secret::RESOURCE, &key.namespace);
        let Some(account) = self.account_of(&secret).await? else {
            let unchanged = Some(secret.meta().resource_version);
            let options = DeleteOptions { resource_version: unchanged, ..DeleteOptions::with_uid(&secret.meta().uid) };
            unless_gone(api.delete(&key.name, &options).await)?;
            pass.deleted(&self.secrets, secret.meta());
            return Ok(());
        };
        let stored = secret.for_update()?;
        let filled = fill(stored.clone(), &account, &self.root_ca, self.key.as_deref())?;
        if filled.str_at("data.token").is_empty() {
            let Key { namespace, name } = key;
            tracing::warn!("the Secret {namespace}/{name} gets no token; set --service-account-private-key-file");
        } else if filled != stored
            && let Some(reply) = unless_gone(api.replace(&key.name, &filled).await)?
        {
            pass.wrote(&self.secrets, &reply)?;
        }
        Ok(())
    }
}

impl Tokens {
    /// The server has the last word, since an account and its Secret are often created together.
    async fn account_of(&self, secret: &Secret) -> Result<Option<Arc<ServiceAccount>>> {
        let (namespace, name) = (&secret.meta().namespace, &secret.metadata.annotations.name);
        let cached = self.accounts.get(namespace, name).filter(|account| secret.is_of(account));
        if cached.is_some() && !secret.metadata.annotations.uid.is_empty() {
            return Ok(cached);
        }
        if !keelson_primitives::names::is_dns_subdomain(name) {
            return Ok(None);
        }
        let reply = unless_gone(self.client.api(&ServiceAccount::RESOURCE, namespace).get(name).await)?;
        let account = reply.map(|reply| reply.json::<ServiceAccount>()).transpose()?;
        Ok(account.filter(|account| secret.is_of(account)).map(Arc::new))
    }

    /// Takes a Secret that is gone off the accounts that list it.
    async fn unlist(&self, secret: &Key) -> Result<()> {
        let api = self.client.api(&ServiceAccount::RESOURCE, &secret.namespace);
        for account in self.accounts.in_namespace(&secret.namespace).iter().filter(|it| it.lists(&secret.name)) {
            let Some(reply) = unless_gone(api.get(&account.metadata.name).await)? else { continue };
            let mut object: Value = reply.json()?;
            object.ensure_array("secrets").retain(|listed| secret.name != listed.str_at("name"));
            unless_gone(api.replace(&account.metadata.name, &object).await)?;
        }
        Ok(())
    }
}

/// The Secret with what it lacks. A token that is there is never replaced.
fn fill(mut secret: Value, account: &ServiceAccount, root_ca: &str, key: Option<&SigningKey>) -> Result<Value> {
    let (namespace, uid) = (account.metadata.namespace.as_str(), account.metadata.uid.as_str());
    if let Some(key) = key.filter(|_| secret.str_at("data.token").is_empty()) {
        let holder = ObjectRef { name: account.metadata.name.to_string(), uid: uid.to_owned() };
        let token = key.sign(&LegacyClaims::new(namespace, holder, secret.name()));
        secret.set_at("data.token", BASE64_STANDARD.encode(token.map_err(|error| Error::Request(error.to_string()))?));
    }
    if secret.str_at("data.namespace").is_empty() {
        secret.set_at("data.namespace", BASE64_STANDARD.encode(namespace));
    }
    if !root_ca.is_empty() {
        secret.ensure_object("data").insert("ca.crt".to_owned(), BASE64_STANDARD.encode(root_ca).into());
    }
    secret.ensure_object("metadata.annotations").insert("kubernetes.io/service-account.uid".to_owned(), uid.into());
    Ok(secret)
}
