//! The controllers and the scheduler, each as a process with caches of its own that can crash.

use std::sync::Arc;
use std::time::Duration;

use keelson_client::Clients;
use keelson_reconcile::Caches;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::AbortOnDropHandle;

use crate::checks::{Verdict, require};
use crate::dice::Dice;
use crate::network::Network;
use crate::server::feature_gates;

const LONGEST_DOWNTIME: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
pub enum Component {
    Controllers,
    Scheduler,
}

/// Dropping it is a crash: what it has not yet got to the server is lost.
pub struct Process {
    component: Component,
    network: Arc<Network>,
    task: AbortOnDropHandle<()>,
    _stop: DropGuard,
}

impl Process {
    pub fn start(component: Component, network: &Arc<Network>) -> Self {
        Self::start_after(Duration::ZERO, component, network)
    }

    pub fn maybe_restart(&mut self, dice: &Dice) {
        let percent = match self.component {
            Component::Controllers => 3,
            Component::Scheduler => 8,
        };
        if dice.percent(percent) && self.is_alive().is_ok() {
            *self = Self::start_after(dice.up_to(LONGEST_DOWNTIME), self.component, &self.network);
        }
    }

    pub fn is_alive(&self) -> Verdict {
        require(!self.task.is_finished(), || format!("the process of the {:?} ended by itself", self.component))
    }

    fn start_after(downtime: Duration, component: Component, network: &Arc<Network>) -> Self {
        let stop = CancellationToken::new();
        let (clients, life) = (network.connect(stop.clone()), stop.clone());
        let task = tokio::spawn(async move {
            tokio::time::sleep(downtime).await;
            run(component, clients, life).await;
        });
        Self { component, network: network.clone(), task: AbortOnDropHandle::new(task), _stop: stop.drop_guard() }
    }
}

pub async fn run(component: Component, clients: Clients, stop: CancellationToken) {
    match component {
        Component::Controllers => {
            let caches = Caches::new(clients("system:kube-controller-manager"), stop.clone());
            let config = keelson_controllers::Config { feature_gates: feature_gates(), ..Default::default() };
            keelson_controllers::run(config, clients, caches, stop).await;
        }
        Component::Scheduler => {
            let client = clients("system:kube-scheduler");
            let config = keelson_scheduler::Config::default().with_feature_gates(feature_gates());
            keelson_scheduler::run(config, client.clone(), &Caches::new(client, stop.clone()), stop).await;
        }
    }
}
