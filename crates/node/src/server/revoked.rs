//! Follows the cluster's revoked certificates, from the first time that a client shows one to this node.

use std::collections::BTreeMap;

use keelson_client::{Client, ListOptions, Resource, Result};
use keelson_pki::{CertificateDer, REVOCATIONS_NAME, REVOCATIONS_NAMESPACE, RevocationList, Revocations, Standing};
use keelson_reconcile::{Cache, Meta, View};
use serde::Deserialize;
use tokio::sync::OnceCell;
use tokio_util::sync::{CancellationToken, DropGuard};

#[derive(Deserialize)]
struct ConfigMap {
    metadata: Meta,
    #[serde(default)]
    data: BTreeMap<String, String>,
}

impl View for ConfigMap {
    const RESOURCE: Resource = Resource::CONFIG_MAPS;

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

pub struct Revoked {
    client: Client,
    revocations: Revocations,
    /// Holds `None` where the API server lets no node read the list, as upstream's does not.
    following: OnceCell<Option<(Cache<ConfigMap>, DropGuard)>>,
}

impl Revoked {
    pub fn new(client: Client) -> Self {
        Self { client, revocations: Revocations::default(), following: OnceCell::new() }
    }

    /// Judges a new connection by its verified chain. While the list has never been read, no certificate counts.
    pub async fn admit(&self, chain: Option<&[CertificateDer<'_>]>) -> Standing {
        if chain.is_some()
            && let Err(error) = self.following.get_or_try_init(|| self.follow()).await
        {
            tracing::warn!("refusing a client certificate, since the node cannot learn which are revoked: {error}");
            return Standing::revoked();
        }
        self.revocations.admit(chain)
    }

    async fn follow(&self) -> Result<Option<(Cache<ConfigMap>, DropGuard)>> {
        match self.client.api(&ConfigMap::RESOURCE, REVOCATIONS_NAMESPACE).get(REVOCATIONS_NAME).await {
            Ok(reply) => self.revocations.replace(RevocationList(reply.json::<ConfigMap>()?.data)),
            Err(error) if error.is_not_found() => {}
            Err(error) if error.code() == Some(403) => return Ok(None),
            Err(error) => return Err(error),
        }
        let (stop, revocations) = (CancellationToken::new(), self.revocations.clone());
        let only = ListOptions { field_selector: format!("metadata.name={REVOCATIONS_NAME}"), ..Default::default() };
        let cache = Cache::<ConfigMap>::start(&self.client, REVOCATIONS_NAMESPACE, only, stop.clone());
        cache.subscribe(move |_, new| {
            revocations.replace(RevocationList(new.map(|config_map| config_map.data.clone()).unwrap_or_default()));
        });
        Ok(Some((cache, stop.drop_guard())))
    }
}
