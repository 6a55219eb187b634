//! `keelson up --apply`: keeps the objects in some files applied to the cluster.

mod read;

use std::collections::HashSet;
use std::convert::identity;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use keelson_apiserver::FileChanges;
use keelson_client::{Api, Client, Patch};
use keelson_primitives::JsonExt;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::read::{Manifest, read};
use crate::output::{complain, say};

/// How often an object is tried again when the fault may be the cluster's, such as a namespace that is not there yet.
const RETRY: Duration = Duration::from_secs(5);
const URL_PATIENCE: Duration = Duration::from_mins(10);

/// The manifests as they were read before the cluster started.
pub struct Manifests {
    paths: Vec<PathBuf>,
    changes: FileChanges,
    wanted: Vec<Manifest>,
}

impl Manifests {
    /// Reads `paths`, so that a file that cannot be read or parsed is found before anything starts.
    pub fn load(paths: Vec<PathBuf>) -> Result<Self> {
        let changes = FileChanges::watch(&paths).context("cannot watch the paths given to --apply")?;
        Ok(Self { wanted: read(&paths)?, paths, changes })
    }

    /// Applies the manifests, and again when they change. Returns only on failure.
    ///
    /// A manifest that is refused at start is such a failure. Later, it is reported and the cluster goes on as it was.
    pub async fn keep_applied(mut self, client: Client, node_address: Option<IpAddr>) -> Result<()> {
        let mut applier =
            Applier { client, node_address, settled: Vec::new(), urls: HashSet::new(), announcers: JoinSet::new() };
        if self.wanted.is_empty() {
            say!("The paths given to --apply hold no objects yet.");
        }
        let mut faults = applier.apply(&self.wanted).await;
        if let Some(index) = faults.iter().position(|fault| !fault.may_pass) {
            return Err(faults.swap_remove(index).error);
        }
        let mut reported = HashSet::new();
        loop {
            let mut current = HashSet::new();
            for Fault { error, .. } in &faults {
                let message = format!("{error:#}");
                if !reported.contains(&message) {
                    complain(error);
                }
                current.insert(message);
            }
            reported = current;
            tokio::select! {
                changed = self.changes.next() => changed.context("cannot watch the paths given to --apply")?,
                () = sleep(RETRY), if faults.iter().any(|fault| fault.may_pass) => {}
            }
            faults = match read(&self.paths) {
                Ok(wanted) => applier.apply(&wanted).await,
                Err(error) => vec![Fault { error, may_pass: false }],
            };
        }
    }
}

struct Fault {
    error: anyhow::Error,
    /// Whether the same manifest may be accepted later.
    may_pass: bool,
}

struct Applier {
    client: Client,
    node_address: Option<IpAddr>,
    /// What needs no applying until it changes.
    settled: Vec<Manifest>,
    urls: HashSet<SocketAddr>,
    announcers: JoinSet<()>,
}

impl Applier {
    async fn apply(&mut self, wanted: &[Manifest]) -> Vec<Fault> {
        self.settled.retain(|manifest| wanted.contains(manifest));
        let pending: Vec<_> = wanted.iter().filter(|manifest| !self.settled.contains(manifest)).collect();
        // A rehearsal, so that one invalid object does not leave an edit half applied.
        // It cannot judge an object whose definition is part of the same edit.
        for manifest in pending.iter().filter(|manifest| !pending.iter().any(|other| other.defines(manifest))) {
            if let Err(fault @ Fault { may_pass: false, .. }) = self.apply_one(manifest, wanted, Api::dry_run).await {
                return vec![fault];
            }
        }
        let (before, mut faults) = (self.settled.len(), Vec::new());
        for manifest in pending {
            match self.apply_one(manifest, wanted, identity).await {
                Ok(stored) => {
                    self.announce_urls(manifest, &stored);
                    self.settled.push(manifest.clone());
                }
                Err(fault) => faults.push(fault),
            }
        }
        match self.settled.len() - before {
            0 => {}
            1 => say!("Applied 1 object."),
            count => say!("Applied {count} objects."),
        }
        faults
    }

    async fn apply_one(&self, manifest: &Manifest, wanted: &[Manifest], mode: fn(Api) -> Api) -> Result<Value, Fault> {
        let invalid =
            |cause: anyhow::Error| Fault { error: cause.context(format!("mend the {manifest}")), may_pass: false };
        let refused = |cause: keelson_client::Error| match (&cause, cause.code()) {
            (keelson_client::Error::Request(_), _) | (_, Some(400 | 405 | 413 | 422)) => invalid(cause.into()),
            _ => Fault { error: anyhow!(cause).context(format!("cannot apply the {manifest} yet")), may_pass: true },
        };
        let served = match self.client.resources(manifest.api_version()).await {
            Err(error) if error.is_not_found() => Vec::new(),
            other => other.map_err(refused)?,
        };
        let Some(served) = served.iter().find(|served| served.resource.kind == manifest.kind()) else {
            if let Some(definition) = wanted.iter().find(|other| other.defines(manifest)) {
                let error = anyhow!("cannot apply the {manifest} yet: the {definition} is not served");
                return Err(Fault { error, may_pass: true });
            }
            return Err(invalid(anyhow!(
                "this cluster serves no kind {} in {}",
                manifest.kind(),
                manifest.api_version()
            )));
        };
        let api = mode(self.client.api(&served.resource, manifest.namespace()));
        let reply =
            api.patch(manifest.name(), Patch::Apply { manager: "keelson", force: true }, &manifest.object).await;
        reply.and_then(|reply| reply.json()).map_err(refused)
    }

    /// Prints the URL of each TCP node port of a Service, once something answers there.
    fn announce_urls(&mut self, manifest: &Manifest, stored: &Value) {
        let Some(host) = self.node_address.filter(|_| (manifest.api_version(), manifest.kind()) == ("v1", "Service"))
        else {
            return;
        };
        for port in stored.items_at("spec.ports").iter().filter(|port| port["protocol"] == "TCP") {
            let Some(number) = port["nodePort"].as_u64().and_then(|number| number.try_into().ok()) else { continue };
            let address = SocketAddr::new(host, number);
            if !self.urls.insert(address) {
                continue;
            }
            let scheme = if port["port"] == 443 { "https" } else { "http" };
            let line = format!("Service {}/{} is at {scheme}://{address}", manifest.namespace(), manifest.name());
            self.announcers.spawn(async move {
                match timeout(URL_PATIENCE, until_reachable(address)).await {
                    Ok(()) => say!("{line}"),
                    Err(_) => say!("{line}, but nothing answers; `keelson status` may say why"),
                }
            });
        }
    }
}

async fn until_reachable(address: SocketAddr) {
    let mut pause = Duration::from_millis(20);
    while !matches!(timeout(Duration::from_secs(1), TcpStream::connect(address)).await, Ok(Ok(_))) {
        sleep(pause).await;
        pause = pause.mul_f32(1.3).min(Duration::from_secs(2));
    }
}
