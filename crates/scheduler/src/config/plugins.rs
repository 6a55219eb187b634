//! A profile's `plugins`: which are on at each extension point, and their weights.

use std::collections::BTreeMap;

use super::{Field, Result};
use crate::plugin::Plugin;
use crate::profile::{PLUGINS, Profile};

/// Upstream's defaults that do not exist here, and so are off already.
const ABSENT: [&str; 2] = ["DynamicResources", "NodeDeclaredFeatures"];

const POINTS: [&str; 13] = [
    "multiPoint",
    "preEnqueue",
    "queueSort",
    "preFilter",
    "filter",
    "postFilter",
    "preScore",
    "score",
    "reserve",
    "permit",
    "preBind",
    "bind",
    "postBind",
];

/// Plugins with their weights.
type Selection = BTreeMap<Plugin, i64>;

/// The point at which a plugin does its work other than scoring.
fn main_point(plugin: Plugin) -> Option<&'static str> {
    match plugin {
        Plugin::SchedulingGates => Some("preEnqueue"),
        Plugin::PrioritySort => Some("queueSort"),
        Plugin::DefaultPreemption => Some("postFilter"),
        Plugin::DefaultBinder => Some("bind"),
        Plugin::NodeResourcesBalancedAllocation | Plugin::ImageLocality => None,
        _ => Some("filter"),
    }
}

fn extends(plugin: Plugin, point: &str) -> bool {
    use Plugin::{ImageLocality, NodeName, NodeUnschedulable, TaintToleration, VolumeBinding};
    match point {
        "multiPoint" => true,
        "score" => PLUGINS.iter().any(|(listed, weight)| *listed == plugin && *weight > 0),
        "preScore" => extends(plugin, "score") && plugin != ImageLocality,
        "preFilter" => extends(plugin, "filter") && !matches!(plugin, NodeName | NodeUnschedulable | TaintToleration),
        "reserve" | "preBind" => plugin == VolumeBinding,
        _ => main_point(plugin) == Some(point),
    }
}

pub fn apply(plugins: &Field, profile: &mut Profile) -> Result<()> {
    plugins.only(&POINTS)?;
    let everywhere = select(plugins, "multiPoint", &PLUGINS.into())?;
    let mut points = BTreeMap::new();
    for point in &POINTS[1..] {
        points.insert(*point, select(plugins, point, &everywhere)?);
    }
    for (point, plugin) in [("queueSort", Plugin::PrioritySort), ("bind", Plugin::DefaultBinder)] {
        plugins.get(point).require(points[point].contains_key(&plugin), &format!("{plugin:?} must stay enabled"))?;
    }
    // A plugin's steps are one piece here, so none can run without the others.
    for (point, served) in
        [("preFilter", "filter"), ("reserve", "filter"), ("preBind", "filter"), ("preScore", "score")]
    {
        let lacks = |plugin: &&Plugin| {
            everywhere.contains_key(plugin) && extends(**plugin, point) && !points[point].contains_key(plugin)
        };
        if let Some(plugin) = points[served].keys().find(lacks) {
            return Err(plugins
                .get(point)
                .error(format!("{plugin:?} is disabled here, so disable it in {served} too")));
        }
    }
    let works = |plugin: &Plugin| main_point(*plugin).is_none_or(|point| points[point].contains_key(plugin));
    profile.enabled = PLUGINS.iter().map(|(plugin, _)| *plugin).filter(works).collect();
    profile.weights.clone_from(&points["score"]);
    Ok(())
}

/// The plugins at one point: the inherited ones that are not disabled there, and those that are enabled there.
fn select(plugins: &Field, point: &str, inherited: &Selection) -> Result<Selection> {
    let lists = plugins.get(point);
    lists.only(&["enabled", "disabled"])?;
    let mut selection = inherited.clone();
    selection.retain(|plugin, _| extends(*plugin, point));
    for entry in lists.get("disabled").items()? {
        entry.only(&["name", "weight"])?;
        match entry.get("name").required::<String>()?.as_str() {
            "*" => selection.clear(),
            name if ABSENT.contains(&name) => {}
            _ => _ = selection.remove(&entry.get("name").required::<Plugin>()?),
        }
    }
    for entry in lists.get("enabled").items()? {
        entry.only(&["name", "weight"])?;
        let plugin: Plugin = entry.get("name").required()?;
        entry.get("name").require(extends(plugin, point), &format!("{plugin:?} has no {point} step"))?;
        selection.insert(plugin, entry.get("weight").number(0, i32::MAX.into())?.unwrap_or(1).max(1));
    }
    Ok(selection)
}
