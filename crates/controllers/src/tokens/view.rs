//! What these controllers read of Secrets, ConfigMaps and ServiceAccounts.

use std::collections::BTreeMap;

use keelson_client::{ListOptions, Resource};
use keelson_reconcile::{Annotated, Cache, Meta, View};
use serde::Deserialize;
use serde_json::Value;

use super::MANAGER;
use crate::Context;
use crate::source::Sourced;

pub const ACCOUNT_TOKEN_TYPE: &str = "kubernetes.io/service-account-token";

/// Not `Debug`, since it holds tokens.
#[derive(Deserialize)]
pub struct Secret {
    pub metadata: Annotated<Account>,
    #[serde(default)]
    pub data: Value,
}

/// The account that a Secret's annotations name.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Account {
    #[serde(rename = "kubernetes.io/service-account.name")]
    pub name: String,
    #[serde(rename = "kubernetes.io/service-account.uid")]
    pub uid: String,
}

impl Secret {
    /// Starts a cache of the Secrets of one type, so that no other Secret is held in memory.
    pub fn cache(context: &Context, namespace: &str, secret_type: &str) -> Cache<Sourced<Self>> {
        let selection = ListOptions { field_selector: format!("type={secret_type}"), ..ListOptions::default() };
        Cache::start(&(context.clients)(MANAGER), namespace, selection, context.stop.clone())
    }

    /// Whether it is the token of this incarnation of an account.
    pub fn is_of(&self, account: &ServiceAccount) -> bool {
        let Account { name, uid } = &self.metadata.annotations;
        account.metadata.name == name.as_str() && (uid.is_empty() || account.metadata.uid == uid.as_str())
    }
}

impl View for Secret {
    const RESOURCE: Resource = Resource::SECRETS;

    fn meta(&self) -> &Meta {
        &self.metadata.meta
    }
}

#[derive(Deserialize)]
pub struct ServiceAccount {
    pub metadata: Meta,
    #[serde(default)]
    pub secrets: Vec<Named>,
}

#[derive(Deserialize)]
pub struct Named {
    #[serde(default)]
    pub name: String,
}

impl ServiceAccount {
    pub fn lists(&self, secret: &str) -> bool {
        self.secrets.iter().any(|listed| listed.name == secret)
    }
}

impl View for ServiceAccount {
    const RESOURCE: Resource = Resource::SERVICE_ACCOUNTS;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

#[derive(Deserialize)]
pub struct ConfigMap {
    metadata: Meta,
    #[serde(default)]
    pub data: BTreeMap<String, String>,
}

impl View for ConfigMap {
    const RESOURCE: Resource = Resource::CONFIG_MAPS;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}
