//! A profile's `pluginConfig`: the arguments of each plugin.

use compact_str::CompactString;
use keelson_rules::SpreadConstraint;

use super::{API_VERSION, Field, Result, seconds};
use crate::plugin::Plugin;
use crate::profile::{Profile, Strategy};

type Reader = fn(&Field, &mut Profile) -> Result<()>;

pub fn apply(entries: &Field, profile: &mut Profile) -> Result<()> {
    let mut seen = Vec::new();
    for entry in entries.items()? {
        entry.only(&["name", "args"])?;
        let (name, args) = (entry.get("name"), entry.get("args"));
        let plugin: Plugin = name.required()?;
        name.require(!seen.contains(&plugin), &format!("{plugin:?} is configured twice"))?;
        seen.push(plugin);
        let (fields, read): (&[&str], Reader) = match plugin {
            Plugin::NodeResourcesFit => (&["scoringStrategy", "ignoredResources", "ignoredResourceGroups"], fit),
            Plugin::NodeResourcesBalancedAllocation => (&["resources"], balance),
            Plugin::NodeAffinity => (&["addedAffinity"], node_affinity),
            Plugin::InterPodAffinity => {
                (&["hardPodAffinityWeight", "ignorePreferredTermsOfExistingPods"], pod_affinity)
            }
            Plugin::PodTopologySpread => (&["defaultConstraints", "defaultingType"], spread),
            Plugin::DefaultPreemption => (&["minCandidateNodesPercentage", "minCandidateNodesAbsolute"], preemption),
            Plugin::VolumeBinding => (&["bindTimeoutSeconds"], volume_binding),
            _ => return Err(name.error(format!("{plugin:?} takes no arguments"))),
        };
        args.only(&[fields, &["apiVersion", "kind"]].concat())?;
        for (field, expected) in [("apiVersion", API_VERSION), ("kind", &format!("{plugin:?}Args"))] {
            let agrees = args.get(field).read::<String>()?.is_none_or(|given| given == expected);
            args.get(field).require(agrees, &format!("must be {expected}"))?;
        }
        read(&args, profile)?;
    }
    Ok(())
}

fn fit(args: &Field, profile: &mut Profile) -> Result<()> {
    profile.ignored_resources = args.get("ignoredResources").read()?.unwrap_or_default();
    profile.ignored_resource_groups = args.get("ignoredResourceGroups").read()?.unwrap_or_default();
    let are_groups = profile.ignored_resource_groups.iter().all(|group| !group.contains('/'));
    args.get("ignoredResourceGroups").require(are_groups, "a group must not contain a slash")?;

    let strategy = args.get("scoringStrategy");
    strategy.only(&["type", "resources", "requestedToCapacityRatio"])?;
    let (kind, ratio) = (strategy.get("type"), strategy.get("requestedToCapacityRatio"));
    profile.strategy = match kind.read::<String>()?.as_deref() {
        None | Some("LeastAllocated") => Strategy::Least,
        Some("MostAllocated") => Strategy::Most,
        Some("RequestedToCapacityRatio") => Strategy::Curve(curve(&ratio)?),
        Some(_) => return Err(kind.error("must be LeastAllocated, MostAllocated or RequestedToCapacityRatio")),
    };
    let is_used = ratio.value.is_null() || matches!(profile.strategy, Strategy::Curve(_));
    ratio.require(is_used, "needs the type RequestedToCapacityRatio")?;
    let resources = weighted_resources(&strategy.get("resources"), 100)?;
    if !resources.is_empty() {
        profile.scored_resources = resources;
    }
    Ok(())
}

fn curve(ratio: &Field) -> Result<Vec<(i64, i64)>> {
    ratio.only(&["shape"])?;
    let mut points: Vec<(i64, i64)> = Vec::new();
    for point in ratio.get("shape").items()? {
        point.only(&["utilization", "score"])?;
        let fullness = point.get("utilization").number(0, 100)?.unwrap_or(0);
        let rises = points.last().is_none_or(|(last, _)| *last < fullness);
        point.get("utilization").require(rises, "must be greater than that of the point before")?;
        points.push((fullness, 10 * point.get("score").number(0, 10)?.unwrap_or(0)));
    }
    ratio.get("shape").require(!points.is_empty(), "needs at least one point").map(|()| points)
}

fn weighted_resources(list: &Field, greatest_weight: i64) -> Result<Vec<(CompactString, i64)>> {
    let mut resources: Vec<(CompactString, i64)> = Vec::new();
    for entry in list.items()? {
        entry.only(&["name", "weight"])?;
        let name: CompactString = entry.get("name").required()?;
        entry.get("name").require(resources.iter().all(|(other, _)| *other != name), "is listed twice")?;
        resources.push((name, entry.get("weight").number(0, greatest_weight)?.unwrap_or(1).max(1)));
    }
    Ok(resources)
}

fn balance(args: &Field, profile: &mut Profile) -> Result<()> {
    let resources = weighted_resources(&args.get("resources"), 1)?;
    if !resources.is_empty() {
        profile.balanced_resources = resources.into_iter().map(|(name, _)| name).collect();
    }
    Ok(())
}

fn node_affinity(args: &Field, profile: &mut Profile) -> Result<()> {
    const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
    const PREFERRED: &str = "preferredDuringSchedulingIgnoredDuringExecution";
    let affinity = args.get("addedAffinity");
    affinity.only(&[REQUIRED, PREFERRED])?;
    affinity.get(REQUIRED).only(&["nodeSelectorTerms"])?;
    let mut terms = affinity.get(REQUIRED).get("nodeSelectorTerms").items()?;
    for entry in affinity.get(PREFERRED).items()? {
        entry.only(&["weight", "preference"])?;
        entry.get("weight").number(1, 100)?;
        terms.push(entry.get("preference"));
    }
    let lists = ["matchExpressions", "matchFields"];
    for term in terms {
        term.only(&lists)?;
        for list in lists {
            term.get(list).items()?.iter().try_for_each(|rule| rule.only(&["key", "operator", "values"]))?;
        }
    }
    profile.added_affinity = affinity.read()?;
    Ok(())
}

fn pod_affinity(args: &Field, profile: &mut Profile) -> Result<()> {
    profile.hard_affinity_weight =
        args.get("hardPodAffinityWeight").number(0, 100)?.unwrap_or(profile.hard_affinity_weight);
    profile.ignore_preferences_of_residents = args.get("ignorePreferredTermsOfExistingPods").read()?.unwrap_or(false);
    Ok(())
}

fn spread(args: &Field, profile: &mut Profile) -> Result<()> {
    let (kind, list) = (args.get("defaultingType"), args.get("defaultConstraints"));
    match kind.read::<String>()?.as_deref() {
        None | Some("System") => return list.require(list.items()?.is_empty(), "needs the defaultingType List"),
        Some("List") => (profile.default_spread, profile.system_spread) = (Vec::new(), false),
        Some(_) => return Err(kind.error("must be System or List")),
    }
    for entry in list.items()? {
        entry.only(&[
            "maxSkew",
            "topologyKey",
            "whenUnsatisfiable",
            "minDomains",
            "matchLabelKeys",
            "nodeAffinityPolicy",
            "nodeTaintsPolicy",
        ])?;
        let constraint: SpreadConstraint = entry.required()?;
        entry.get("maxSkew").require(constraint.max_skew > 0, "must be greater than zero")?;
        entry.get("topologyKey").require(!constraint.topology_key.is_empty(), "is required")?;
        entry.get("whenUnsatisfiable").required::<String>()?;
        profile.default_spread.push(constraint);
    }
    Ok(())
}

fn preemption(args: &Field, profile: &mut Profile) -> Result<()> {
    let count = |name, most, default| Ok(args.get(name).number(0, most)?.map_or(default, |count| count as usize));
    profile.min_candidates_percentage = count("minCandidateNodesPercentage", 100, profile.min_candidates_percentage)?;
    profile.min_candidates = count("minCandidateNodesAbsolute", i32::MAX.into(), profile.min_candidates)?;
    args.require(profile.min_candidates_percentage + profile.min_candidates > 0, "the two minimums cannot both be zero")
}

fn volume_binding(args: &Field, profile: &mut Profile) -> Result<()> {
    let timeout = args.get("bindTimeoutSeconds").number(0, i32::MAX.into())?;
    profile.bind_timeout = timeout.map_or(profile.bind_timeout, seconds);
    Ok(())
}
