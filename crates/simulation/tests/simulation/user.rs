//! A user who asks for more than the nodes can hold, and keeps changing their mind.

use std::time::Duration;

use keelson_primitives::JsonExt;
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::dice::Dice;
use crate::history::History;
use crate::server::Admin;
use crate::workloads::{BUDGETS, Kind, POD_GROUPS, PODS, PRIORITIES, gang_of, is_terminating, pod_spec};

/// Workloads that have budgets, and that the user disturbs only by evictions.
const GUARDED: [(Kind, &str); 2] = [(Kind::Deployment, "guarded-web"), (Kind::StatefulSet, "guarded-db")];
const GUARDED_REPLICAS: u32 = 3;

pub struct User {
    admin: Admin,
    history: History,
    dice: Dice,
    gangs_made: u32,
    gangs: Vec<String>,
}

impl User {
    /// Creates the priority classes, the guarded workloads and one workload of each kind.
    pub async fn move_in(admin: Admin, history: History, dice: Dice) -> Self {
        let account = json!({"metadata": {"name": "default"}});
        admin.send("POST", "/api/v1/namespaces/default/serviceaccounts", &account).await;
        for (name, value) in PRIORITIES {
            let class = json!({"metadata": {"name": name}, "value": value});
            admin.send("POST", "/apis/scheduling.k8s.io/v1/priorityclasses", &class).await;
        }
        let user = Self { admin, history, dice, gangs_made: 0, gangs: Vec::new() };
        for (kind, name) in GUARDED {
            let spec = json!({"replicas": GUARDED_REPLICAS});
            let workload = kind.object(name, spec, pod_spec("example.com/app:1", 250, "vital"));
            user.admin.send("POST", &kind.collection(), &workload).await;
            user.replace_budget(name).await;
        }
        for kind in Kind::ALL {
            user.create(kind, &format!("{}-1", kind.singular())).await;
        }
        user
    }

    pub async fn act(&mut self) {
        // With few names, an object often takes the name of one that has only just gone.
        let kind = *self.dice.pick(&Kind::ALL).unwrap();
        let name = format!("{}-{}", kind.singular(), self.dice.between(1..=2));
        let path = format!("{}/{name}", kind.collection());
        let guarded = self.dice.pick(&GUARDED).unwrap().1;
        match self.dice.between(1..=100) {
            ..=20 => self.create(kind, &name).await,
            21..=32 => self.admin.send("PATCH", &path, &json!({"spec": self.scaling(kind)})).await,
            33..=44 => self.admin.send("PATCH", &path, &json!({"spec": self.update(kind)})).await,
            45..=52 => {
                let policy = self.dice.pick(&["Background", "Foreground", "Orphan"]);
                self.admin.send("DELETE", &path, &json!({"propagationPolicy": policy})).await;
            }
            53..=60 => self.disturb_a_pod().await,
            61..=80 => self.drain(guarded).await,
            81..=83 => self.replace_budget(guarded).await,
            84..=93 => self.create_gang().await,
            _ => self.delete_gang().await,
        }
    }

    async fn create(&self, kind: Kind, name: &str) {
        self.admin.send("POST", &kind.collection(), &kind.random(name, &self.dice)).await;
    }

    fn scaling(&self, kind: Kind) -> Value {
        match kind {
            Kind::Deployment | Kind::StatefulSet => json!({"replicas": self.dice.between(0..=5)}),
            Kind::DaemonSet => json!({"minReadySeconds": self.dice.between(0..=3)}),
            Kind::Job => json!({"parallelism": self.dice.between(1..=3)}),
        }
    }

    fn update(&self, kind: Kind) -> Value {
        match kind {
            Kind::Job => json!({"suspend": self.dice.percent(50)}),
            _ => json!({"template": {"spec": kind.random_pod_spec(&self.dice)}}),
        }
    }

    fn pod_names(&self, wanted: impl Fn(&Value) -> bool) -> Vec<String> {
        let state = self.history.state();
        state.of_kind("Pod").filter(|pod| !is_terminating(pod) && wanted(pod)).map(|pod| pod.name().into()).collect()
    }

    async fn disturb_a_pod(&self) {
        let pods = self.pod_names(|pod| gang_of(pod).is_empty() && !pod.name().starts_with("guarded"));
        match (self.dice.pick(&pods), self.dice.percent(50)) {
            (Some(name), true) => self.admin.evict(name).await,
            (Some(name), false) => self.admin.send("DELETE", &format!("{PODS}/{name}"), &json!({})).await,
            (None, _) => {}
        }
    }

    /// Tries to evict every pod of a workload, twice over, as `kubectl drain` would.
    async fn drain(&self, app: &str) {
        let pods = self.pod_names(|pod| pod.label("app") == Some(app));
        for name in pods.iter().cycle().take(2 * pods.len()) {
            self.admin.evict(name).await;
            sleep(Duration::from_millis(100)).await;
        }
    }

    async fn replace_budget(&self, app: &str) {
        let limit = if self.dice.percent(50) { "minAvailable" } else { "maxUnavailable" };
        let spec =
            json!({limit: self.dice.between(1..=GUARDED_REPLICAS - 1), "selector": {"matchLabels": {"app": app}}});
        self.admin.send("DELETE", &format!("{BUDGETS}/{app}"), &json!({})).await;
        self.admin.send("POST", BUDGETS, &json!({"metadata": {"name": app}, "spec": spec})).await;
    }

    async fn create_gang(&mut self) {
        self.gangs_made += 1;
        let (name, size) = (format!("gang-{}", self.gangs_made), self.dice.between(2..=4));
        let group = json!({"metadata": {"name": name}, "spec": {"schedulingPolicy": {"gang": {"minCount": size}}}});
        self.admin.send("POST", POD_GROUPS, &group).await;
        let mut spec = pod_spec("example.com/app:1", 500 * self.dice.between(1..=3), "vital");
        spec["schedulingGroup"] = json!({"podGroupName": name});
        for member in 0..size {
            let metadata = json!({"name": format!("{name}-{member}"), "labels": {"app": name}});
            self.admin.send("POST", PODS, &json!({"metadata": metadata, "spec": spec})).await;
            sleep(self.dice.up_to(Duration::from_millis(400))).await;
        }
        self.gangs.push(name);
    }

    async fn delete_gang(&mut self) {
        let Some(name) = self.dice.pick(&self.gangs).cloned() else { return };
        self.gangs.retain(|gang| *gang != name);
        self.admin.send("DELETE", &format!("{PODS}?labelSelector=app%3D{name}"), &json!({})).await;
        self.admin.send("DELETE", &format!("{POD_GROUPS}/{name}"), &json!({})).await;
    }
}
