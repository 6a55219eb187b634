//! Runs the real controllers and scheduler against the real API server, in simulated time, over a network that fails.
//!
//! `KEELSON_SIMULATION_SEEDS=100..200` runs other seeds. A seed fixes the dice of the user, the kubelets and the faults.
//! Uids, generated names and the order of hash maps still vary, so a failure may take a few runs to show again; its
//! history is saved.

mod checks;
mod clock;
mod components;
mod dice;
mod history;
mod kubelets;
mod network;
mod scenarios;
mod server;
mod user;
mod workloads;

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use keelson_store::Store;
use tokio::time::sleep;

use crate::checks::Verdict;
use crate::components::{Component, Process};
use crate::dice::Dice;
use crate::history::History;
use crate::kubelets::Kubelets;
use crate::network::Network;
use crate::server::Admin;
use crate::user::User;

const SEEDS_VARIABLE: &str = "KEELSON_SIMULATION_SEEDS";
const DEFAULT_SEEDS: Range<u64> = 0..2;
const STEPS: usize = 120;
/// Longer than the back-offs and time-outs that recovery may need, and shorter than the last resort of a controller
/// that never sees its own writes.
const SETTLING_TIME: Duration = Duration::from_secs(270);
/// Long enough for that last resort to show.
const QUIET_TIME: Duration = Duration::from_secs(330);

#[test]
fn the_cluster_stays_safe_and_comes_to_rest() {
    let mut failures = Vec::new();
    for seed in seeds() {
        let (store, history) = (Store::in_memory(), History::default());
        if let Err(fault) = clock::run(&store, simulate(seed, &store, &history)) {
            let file = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("simulation-{seed}.jsonl"));
            history.save(&file);
            failures.push(format!("seed {seed}: {fault}\n  its history is in {}", file.display()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var(SEEDS_VARIABLE) else { return DEFAULT_SEEDS };
    let seeds = text.split_once("..").and_then(|(first, end)| Some(first.parse().ok()?..end.parse().ok()?));
    seeds.filter(|seeds| !seeds.is_empty()).unwrap_or_else(|| panic!("{SEEDS_VARIABLE} must be a range such as 0..10"))
}

async fn simulate(seed: u64, store: &Store, history: &History) -> Verdict {
    let dice = Dice::new(seed);
    let server = server::start(store.clone()).await;
    let admin = Admin::new(server.clone());
    let kubelets = Kubelets::start(&admin, history, dice.split()).await;
    for node in ["a", "b", "c"] {
        kubelets.add_node(node, 4).await;
    }
    let mut user = User::move_in(admin, history.clone(), dice.split()).await;

    let network = Arc::new(Network::new(server, dice.split()));
    let mut processes = [Component::Controllers, Component::Scheduler].map(|it| Process::start(it, &network));
    for _ in 0..STEPS {
        user.act().await;
        sleep(dice.up_to(Duration::from_secs(2))).await;
        for process in &mut processes {
            process.maybe_restart(&dice);
        }
    }
    network.heal();

    let safe = || checks::history(&history.changes());
    let rested = come_to_rest(&network).await;
    safe().and(rested).and(checks::placement(&history.state())).map_err(|fault| format!("while crowded, {fault}"))?;
    // Workloads can only reach their goals once there is room for all of them.
    kubelets.add_node("spare", 1000).await;
    let rested = come_to_rest(&network).await;
    safe().and(rested).and(checks::placement(&history.state())).and(checks::convergence(&history.state()))?;
    println!("seed {seed}: {} changes, {}", history.changes().len(), network.summary());
    processes.iter().try_for_each(Process::is_alive).and(network.nothing_was_forbidden())
}

async fn come_to_rest(network: &Network) -> Verdict {
    sleep(SETTLING_TIME).await;
    network.take_writes();
    sleep(QUIET_TIME).await;
    checks::silence(&network.take_writes())
}
