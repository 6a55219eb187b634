//! Groups of pods, on nodes of two cores whose first letter is their rack.

use keelson_primitives::FeatureGates;
use keelson_reconcile::views::PodGroupView;

use super::preemption::ranked;
use super::*;

const PLACED: &str = "g PodGroupScheduled=true";
const UNPLACED: &str = "g PodGroupScheduled=false";

fn world(nodes: &[&str]) -> World {
    let gates = "GenericWorkload=true,GangScheduling=true,TopologyAwareWorkloadScheduling=true,\
                 WorkloadAwarePreemption=true";
    let config = Config::default().with_feature_gates(FeatureGates::parse(gates).unwrap());
    let mut world = World { planner: Planner::new(&config, 1), ..World::new() };
    nodes.iter().for_each(|name| _ = world.node(name, json!({"labels": {"rack": name[..1]}})));
    world
}

fn gang(min_count: usize) -> PodGroupView {
    PodGroupView { min_count, ..PodGroupView::default() }
}

impl World {
    fn group(&mut self, name: &str, mut group: PodGroupView) -> &mut Self {
        (group.meta.name, group.meta.uid) = (name.into(), name.into());
        self.planner.group_changed(None, Some(&Arc::new(group)));
        self
    }

    /// Adds a pod that fills a node to the group that is the first letter of its name.
    fn join(&mut self, name: &str, node: &str) -> &mut Self {
        let mut spec = ranked(node, 2, 0);
        spec["schedulingGroup"] = json!({"podGroupName": name[..1]});
        self.pod(name, spec)
    }

    fn members(&mut self, count: usize) -> &mut Self {
        (0..count).fold(self, |world, index| world.join(&format!("g{index}"), ""))
    }

    /// The racks of the placed members of `g`.
    fn racks(&self) -> String {
        let members = self.pods.values().filter(|pod| pod.needs.group == "g");
        members.filter_map(|pod| pod.node_name.chars().next()).collect()
    }
}

#[test]
fn a_group_gets_its_minimum_or_nothing() {
    let racked = |min_count| PodGroupView { topology_key: "rack".into(), ..gang(min_count) };
    #[rustfmt::skip]
    let cases = [
        ("all fit",                  gang(2),   2, vec!["a1", "a2"],             "aa", PLACED),
        ("too little room",          gang(3),   3, vec!["a1", "a2"],             "",   UNPLACED),
        ("too few pods",             gang(2),   1, vec!["a1", "a2"],             "",   ""),
        ("the minimum is enough",    gang(2),   3, vec!["a1", "a2"],             "aa", PLACED),
        ("a basic group takes any",  gang(0),   2, vec!["a1"],                   "a",  PLACED),
        ("one rack must hold all",   racked(2), 2, vec!["a1", "b1"],             "",   UNPLACED),
        ("the rack that holds most", racked(1), 3, vec!["a1", "b1", "b2", "c1"], "bb", PLACED),
    ];
    for (rule, group, count, nodes, racks, condition) in cases {
        let mut world = world(&nodes);
        let writes = world.group("g", group).members(count).run();
        assert_eq!((world.racks().as_str(), writes.rsplit("; ").next().unwrap()), (racks, condition), "{rule}");
    }
}

#[test]
fn a_waiting_gang_holds_no_room_and_moves_when_it_can() {
    let mut world = world(&["a1", "a2"]);
    assert_eq!(world.pod("p", ranked("a1", 2, 0)).members(2).run(), "");
    assert_eq!(world.explanation("g0"), "waiting for pod group \"g\" to appear");
    assert_eq!(world.group("g", gang(2)).run(), UNPLACED);
    let why = "only 1 of 2 needed pods fit. 0/2 nodes are available: 2 Insufficient cpu.";
    assert_eq!(world.explanation("g1"), format!("pod group is unschedulable: {why}"));
    assert_eq!(world.pod("q", ranked("", 2, 0)).run(), "q on a2");
    assert_eq!(world.delete("p").run(), "");
    assert!(world.delete("q").run().ends_with(PLACED));
    assert_eq!(world.join("g2", "").run(), "");
    assert!(world.explanation("g2").starts_with("no further pod of the group fits. 0/2 nodes"));
}

#[test]
fn a_half_placed_gang_is_finished_first() {
    let mut restarted = world(&["a1", "a2"]);
    restarted.pod("older", ranked("", 2, 0)).group("g", gang(2)).join("g0", "a1").join("g1", "");
    assert_eq!(restarted.run(), format!("g1 on a2; {PLACED}"));

    let mut world = world(&["a1", "a2"]);
    let binds = world.group("g", gang(2)).members(2).actions();
    let mut urgent = ranked("", 2, 9);
    urgent["preemptionPolicy"] = "Never".into();
    world.apply(&binds[0]);
    world.pod("urgent", urgent).run();
    world.planner.retry(&binds[1]);
    assert!(world.run().ends_with(PLACED));
}

#[test]
fn a_gang_preempts_only_if_it_then_fits() {
    let high = PodGroupView { priority: Some(5), ..gang(2) };
    let mut world = world(&["a1", "a2"]);
    world.pod("p", ranked("a1", 2, 1)).pod("q", ranked("a2", 2, 9));
    assert_eq!(world.group("g", high).members(2).run(), UNPLACED);
    assert_eq!(world.delete("q").run(), format!("evict p; {UNPLACED}"));
    assert_eq!(world.pod("small", ranked("", 1, 0)).run(), "", "the free node is kept too");
    assert!(world.delete("p").run().ends_with(PLACED));
}

#[test]
fn a_group_is_preempted_as_its_mode_says() {
    let cases = [(false, 0, "evict v0"), (true, 0, "v DisruptionTarget=true; evict v0; evict v1"), (true, 9, "")];
    for (disrupted_whole, priority, expected) in cases {
        let mut world = world(&["a1", "b1"]);
        world.group("v", PodGroupView { disrupted_whole, priority: Some(priority), ..gang(2) });
        world.join("v0", "a1").join("v1", "b1").run();
        let mut pod = ranked("", 2, 5);
        pod["nodeSelector"] = json!({"rack": "a"});
        assert_eq!(world.pod("x", pod).run(), expected);
    }
}

#[test]
fn without_the_gate_a_group_means_nothing() {
    assert_eq!(World::new().node("a", json!({})).members(1).run(), "g0 on a");
}
