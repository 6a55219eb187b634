//! Turns the markers of a Go declaration into the table's `name=value` facts.

use std::collections::BTreeSet;

use anyhow::{Context, Result};

use super::go::{Field, Markers};
use super::sources::Source;

/// `+k8s:` markers that direct Go's code generators and state nothing about the API.
const GENERATOR_MARKERS: [&str; 6] =
    ["conversion-gen", "deepcopy-gen", "defaulter-gen", "deprecated", "openapi-gen", "prerelease-lifecycle-gen"];

/// An alpha or beta kind is deprecated this many releases after it appears, and removed as many after that.
const RELEASES_PER_STAGE: u32 = 3;

/// The minor releases between which a kind is served.
pub struct Lifecycle {
    introduced: u32,
    pub deprecated_and_removed: Option<(u32, u32)>,
}

impl Lifecycle {
    pub fn of(source: &Source, markers: &Markers) -> Option<Lifecycle> {
        let release = |stage| lifecycle_marker(markers, stage)?.strip_prefix("1.")?.parse::<u32>().ok();
        let introduced = release("introduced")?;
        let deprecated = release("deprecated").unwrap_or(introduced + RELEASES_PER_STAGE);
        let removed = release("removed").unwrap_or(deprecated + RELEASES_PER_STAGE);
        Some(Lifecycle { introduced, deprecated_and_removed: is_prerelease(source).then_some((deprecated, removed)) })
    }
}

pub fn is_prerelease(source: &Source) -> bool {
    source.version().contains("alpha") || source.version().contains("beta")
}

fn lifecycle_marker<'a>(markers: &'a Markers, name: &str) -> Option<&'a str> {
    let prefix = format!("k8s:prerelease-lifecycle-gen:{name}=");
    markers.0.iter().find_map(|marker| marker.strip_prefix(&prefix))
}

pub fn of_type(source: &Source, name: &str, markers: &Markers) -> Vec<String> {
    let mut facts = Vec::new();
    if let Some(lifecycle) = Lifecycle::of(source, markers) {
        facts.push(format!("introduced=1.{}", lifecycle.introduced));
        if let Some((deprecated, removed)) = lifecycle.deprecated_and_removed {
            facts.extend([format!("deprecated=1.{deprecated}"), format!("removed=1.{removed}")]);
        }
        facts.extend(lifecycle_marker(markers, "replacement").map(|kind| format!("replacement={kind}")));
    }
    if markers.has("enum") || markers.0.iter().any(|marker| marker.ends_with("k8s:enum")) {
        let constants = source.go.constants.iter().filter(|constant| constant.ty == name);
        let values: BTreeSet<_> = constants.map(|constant| &constant.value).collect();
        facts.extend(values.iter().map(|value| format!("enum={value}")));
    }
    if markers.has("union") {
        facts.push("union=".to_owned());
    }
    facts.extend(shared(markers));
    facts
}

pub fn of_field(source: &Source, field: &Field) -> Result<Vec<String>> {
    let markers = &field.markers;
    let mut facts = Vec::new();
    facts.extend(markers.values("listType").map(|value| format!("list={value}")).take(1));
    facts.extend(markers.values("listMapKey").map(|value| format!("key={value}")));
    facts.extend(field.tag("patchStrategy").map(|value| format!("patch={value}")));
    facts.extend(field.tag("patchMergeKey").map(|value| format!("mergeKey={value}")));
    for default in markers.values("default") {
        facts.push(match default.strip_prefix("ref(").and_then(|rest| rest.strip_suffix(')')) {
            Some(name) => format!("default={:?}", source.go.constant(name).with_context(|| format!("no {name}"))?),
            None => format!("default={default}"),
        });
    }
    let gates = markers.values("featureGate").flat_map(|gates| gates.split(','));
    facts.extend(gates.map(|gate| format!("gate={}", gate.trim())));
    if markers.has("unionDiscriminator") {
        facts.push("union=discriminator".to_owned());
    }
    facts.extend(shared(markers));
    Ok(facts)
}

/// Facts that both types and fields can have.
fn shared(markers: &Markers) -> impl Iterator<Item = String> {
    let map_type = markers.values("structType").chain(markers.values("mapType")).map(|value| format!("map={value}"));
    let tags = markers.0.iter().filter_map(|marker| marker.strip_prefix("k8s:"));
    let tags = tags.filter(|tag| !GENERATOR_MARKERS.iter().any(|marker| tag.starts_with(marker)));
    map_type.chain(tags.map(|tag| format!("tag={tag}")))
}
