//! The built-in controllers. Each is a pure planner, from cached state to writes, and a thin driver that sends them.

mod condition;
mod deployment;
mod endpoint_slice;
mod furnishing;
mod garbage;
mod namespace;
mod node_taints;
mod ownership;
mod protection;
mod replica_set;
mod service_cidr;
mod source;
mod template;
#[cfg(test)]
mod testing;
mod writes;

use futures_util::future::BoxFuture;
use keelson_client::{Client, Clients};
use keelson_primitives::{FeatureGates, GIT_VERSION};
use keelson_reconcile::{Caches, Recorder};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

/// Starts a controller's caches, and returns the work that runs until the stop.
type Start = fn(&Context) -> BoxFuture<'static, ()>;

/// The first pod waits for the first three. The garbage collector comes last, to reuse the others' caches.
const CONTROLLERS: [(&str, Start); 12] = [
    ("serviceaccount", furnishing::start_service_accounts),
    ("root-ca-cert-publisher", furnishing::start_root_ca),
    ("nodelifecycle", node_taints::start),
    ("deployment", deployment::start),
    ("replicaset", replica_set::start),
    ("endpointslice", endpoint_slice::start),
    ("namespace", namespace::start),
    ("pvc-protection", protection::start::<protection::ClaimGuard>),
    ("pv-protection", protection::start::<protection::VolumeGuard>),
    ("volumeattributesclass-protection", protection::start::<protection::AttributesClassGuard>),
    ("service-cidr-controller", service_cidr::start),
    ("garbagecollector", garbage::start),
];

/// The controllers' names, which are upstream's.
pub const NAMES: [&str; CONTROLLERS.len()] = {
    let mut names = [""; CONTROLLERS.len()];
    let mut index = 0;
    while index < names.len() {
        names[index] = CONTROLLERS[index].0;
        index += 1;
    }
    names
};

/// How the controllers run.
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The PEM certificates that pods are given to verify the API server.
    pub root_ca: String,
    /// The [`NAMES`] of controllers that are not to run.
    pub disabled: Vec<String>,
    /// The cluster's feature gates.
    pub feature_gates: FeatureGates,
}

/// Runs the controllers until `stop`.
pub async fn run(config: Config, clients: Clients, caches: Caches, stop: CancellationToken) {
    let context = Context { config, clients, caches, stop };
    let enabled =
        CONTROLLERS.iter().filter(|(name, _)| !context.config.disabled.iter().any(|disabled| disabled == name));
    let running: JoinSet<()> = enabled.map(|(_, start)| start(&context)).collect();
    running.join_all().await;
    context.stop.cancelled().await;
}

/// What every controller starts from.
struct Context {
    config: Config,
    clients: Clients,
    caches: Caches,
    stop: CancellationToken,
}

impl Context {
    /// A client that acts as one of the ServiceAccounts in `kube-system`.
    fn client(&self, account: &str) -> Client {
        let user = format!("system:serviceaccount:kube-system:{account}");
        // Tools know this field manager, and upstream's controllers can take over the fields that it owns.
        (self.clients)(&user).with_user_agent(&format!("kube-controller-manager/{GIT_VERSION} {user}"))
    }

    /// Such a client, and a recorder of events from `component`.
    fn identity(&self, account: &str, component: &str) -> (Client, Recorder) {
        let client = self.client(account);
        (client.clone(), Recorder::new(client, component, ""))
    }
}
