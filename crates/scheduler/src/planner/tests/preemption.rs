//! Who is preempted, and what happens to the room.

use keelson_reconcile::views::BudgetView;

use super::*;

/// The spec of a pod that needs whole cores. `node` is empty for one that waits.
pub(super) fn ranked(node: &str, cores: u8, priority: i32) -> Value {
    let mut spec = cpu(&cores.to_string());
    (spec["nodeName"], spec["priority"]) = (node.into(), priority.into());
    spec
}

impl World {
    /// Carries out actions until none is due, and describes all but the explanations.
    pub(super) fn run(&mut self) -> String {
        let mut lines = Vec::new();
        while let Some(action) = self.planner.next_action() {
            let line = self.apply(&action);
            lines.extend((!matches!(action, Action::Explain { .. })).then_some(line));
        }
        lines.join("; ")
    }

    pub(super) fn explanation(&self, pod: &str) -> &str {
        &self.pods[pod].unscheduled.as_ref().unwrap().message
    }

    /// Adds a budget over the pods whose names start with `guarded`.
    fn budget(&mut self, allowed: i32) -> &mut Self {
        let budget = json!({"metadata": {"name": "b"}, "status": {"disruptionsAllowed": allowed},
            "spec": {"selector": {"matchLabels": {"guarded": "true"}}}});
        let budget: BudgetView = serde_json::from_str(&budget.to_string()).unwrap();
        self.planner.budget_changed(None, Some(&Arc::new(budget)));
        self
    }

    /// Adds pods as `(name, node, cores, priority)`, which started in that order, and their nodes.
    fn residents(&mut self, pods: &[(&str, &str, u8, i32)]) -> &mut Self {
        for (index, (name, node, cores, priority)) in pods.iter().enumerate() {
            let labels = json!({"guarded": name.starts_with("guarded").to_string()});
            let pod = json!({"metadata": {"name": name, "uid": name, "labels": labels},
                "spec": ranked(node, *cores, *priority), "status": {"startTime": format!("2026-01-01T00:00:0{index}Z")}});
            self.node(node, json!({})).put(serde_json::from_str(&pod.to_string()).unwrap());
        }
        self
    }
}

#[test]
fn the_least_harmful_victims_go() {
    #[rustfmt::skip]
    let cases = [
        ("equals are safe",            1, vec![("p", "a", 2, 9)],                                     ""),
        ("the lesser of a node",       1, vec![("p", "a", 1, 1), ("q", "a", 1, 2)],                   "evict p"),
        ("the younger of equals",      1, vec![("p", "a", 1, 1), ("q", "a", 1, 1)],                   "evict q"),
        ("none that does not help",    2, vec![("p", "a", 0, 1), ("q", "a", 1, 2)],                   "evict q"),
        ("none if all are too few",    2, vec![("p", "a", 1, 1), ("q", "a", 1, 9)],                   ""),
        ("a budget earns a reprieve",  1, vec![("guarded", "a", 1, 1), ("q", "a", 1, 2)],             "evict q"),
        ("a budget steers the choice", 2, vec![("guarded", "a", 2, 1), ("q", "b", 2, 5)],             "evict q"),
        ("a budget is no veto",        2, vec![("guarded", "a", 2, 1)],                               "evict guarded"),
        ("lowest highest priority",    2, vec![("p", "a", 1, 2), ("q", "a", 1, 2), ("r", "b", 2, 3)], "evict p; evict q"),
        ("fewer victims",              2, vec![("r", "b", 2, 2), ("p", "a", 1, 2), ("q", "a", 1, -5)], "evict r"),
        ("the later start",            2, vec![("p", "a", 2, 1), ("q", "b", 2, 1), ("r", "c", 2, 2)], "evict q"),
    ];
    for (rule, cores, residents, expected) in cases {
        assert_eq!(
            World::new().budget(0).residents(&residents).pod("x", ranked("", cores, 9)).run(),
            expected,
            "{rule}"
        );
    }
}

#[test]
fn a_budget_is_not_spent_twice_before_its_status_catches_up() {
    let mut world = World::new();
    world.budget(1).residents(&[("guarded1", "a", 2, 1), ("guarded2", "b", 2, 1), ("q", "c", 2, 5)]);
    assert_eq!(world.pod("x", ranked("", 2, 9)).pod("y", ranked("", 2, 9)).run(), "evict guarded2; evict q");
}

#[test]
fn the_explanation_says_why_preemption_is_of_no_use() {
    let mut never = ranked("", 2, 9);
    never["preemptionPolicy"] = "Never".into();
    let mut world = World::new();
    world.residents(&[("p", "a", 2, 1)]).node("b", tainted("NoSchedule"));
    assert_eq!(world.pod("x", ranked("", 2, 1)).pod("never", never).run(), "");
    let why = |pod| world.explanation(pod).split_once(". preemption: ").unwrap().1;
    assert_eq!(why("never"), "not eligible due to preemptionPolicy=Never.");
    let counts = "1 No preemption victims found for incoming pod, 1 Preemption is not helpful for scheduling";
    assert_eq!(why("x"), format!("0/2 nodes are available: {counts}."));
}

#[test]
fn room_is_kept_for_the_nominee_against_all_but_its_betters() {
    let mut world = World::new();
    world.residents(&[("p", "a", 1, 1), ("q", "a", 1, 1)]);
    assert_eq!(world.pod("x", ranked("", 2, 5)).run(), "evict p; evict q");
    assert_eq!(world.pods["x"].nominated_node.as_deref().unwrap(), "a");
    assert_eq!(world.delete("p").pod("small", ranked("", 1, 1)).run(), "");

    let mut restarted = World::new();
    restarted.node("a", json!({}));
    world.pods.values().for_each(|pod| _ = restarted.put(PodView::clone(pod)));
    assert_eq!(restarted.run(), "");
    assert_eq!(restarted.delete("x").run(), "small on a");

    assert_eq!(world.pod("better", ranked("", 1, 9)).run(), "better on a");
    assert_eq!(world.delete("q").run(), "small on a");
    assert_eq!(world.pods["x"].nominated_node, None);
    assert_eq!(world.delete("better").run(), "evict small");
    assert_eq!(world.delete("small").run(), "x on a");
}

#[test]
fn a_failed_eviction_is_repeated_while_it_has_a_point() {
    let mut world = World::new();
    let failed = world.residents(&[("p", "a", 2, 1)]).pod("x", ranked("", 2, 5)).actions().remove(0);
    world.planner.retry(&failed);
    let failed = world.actions().remove(0);
    assert!(matches!(&failed, Action::Chore(Chore { task: Task::Evict(_), failures: 1, .. })));
    world.delete("x").planner.retry(&failed);
    assert_eq!(world.run(), "");
    assert_eq!(world.pod("y", ranked("", 2, 5)).run(), "evict p");
}
