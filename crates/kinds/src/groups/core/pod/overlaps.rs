//! Warnings about the ports and files of a pod that get in each other's way.

use std::collections::HashMap;

use keelson_primitives::JsonExt;

use super::all_containers;
use crate::Field;

/// How many earlier ports or files each is compared with, which bounds the work for a huge pod.
const MAX_COMPARED: usize = 256;

/// Warns about ports, in whichever containers, that share a number or a name.
pub fn warn_of_ports(spec: Field) {
    let (mut by_number, mut by_name) = (HashMap::<_, Vec<Field>>::new(), HashMap::<_, Field>::new());
    for port in all_containers(spec).flat_map(|container| container.each("ports")) {
        if port.has("hostIP") && !port.has("hostPort") {
            port.warn(&format!("hostIP set without hostPort: {}", port.value));
        }
        let earlier = by_number.entry((port.int_at("containerPort"), port.str_at("protocol"))).or_default();
        if let Some((clash, other)) = earlier.iter().find_map(|&other| Some((port_clash(port, other)?, other))) {
            port.warn(&format!("{clash} port definition with {}", other.path()));
        }
        earlier.extend((earlier.len() < MAX_COMPARED).then_some(port));
        let name = port.str_at("name");
        if let Some(first) = by_name.get(name).map(|first| first.path()) {
            port.warn(&format!(
                "duplicate port name {name:?} with {first}, services and probes that select ports by name will use \
                 {first}"
            ));
        } else if !name.is_empty() {
            by_name.insert(name, port);
        }
    }
}

fn port_clash(a: Field, b: Field) -> Option<&'static str> {
    let same_port = a.at("hostPort") == b.at("hostPort");
    if same_port && a.at("hostIP") == b.at("hostIP") {
        Some("duplicate")
    } else if !a.has("hostPort") || !b.has("hostPort") {
        Some("overlapping")
    } else {
        (same_port && a.has("hostIP") != b.has("hostIP")).then_some("dangerously ambiguous")
    }
}

/// Warns about files of a volume that have the same path, or of which one would be the directory of another.
pub fn warn_of_files(volume: Field) {
    let Some((kind, source)) = ["configMap", "secret", "downwardAPI", "projected"]
        .into_iter()
        .find_map(|kind| Some((kind, volume.value.opt_at(kind)?)))
    else {
        return;
    };
    let warn = |fault: &str| {
        let subject = format!("volume {:?} ({})", volume.str_at("name"), describe((kind, source)));
        volume.rooted_at("").warn(&format!("{subject}{fault}"));
    };
    let projections = source.items_at("sources");
    projections.iter().filter(|one| one.entries_at("").count() == 0).for_each(|_| warn(" has no sources provided"));

    let mut earlier = Vec::new();
    for origin in projections.iter().flat_map(|projection| projection.entries_at("")).chain([(kind, source)]) {
        let show = |(path, origin): File| match kind {
            "projected" => format!("{path:?} ({})", describe(origin)),
            _ => format!("{path:?}"),
        };
        let single = ["path", "certificateChainPath", "keyPath", "credentialBundlePath"].map(|f| origin.1.str_at(f));
        let paths = origin.1.items_at("items").iter().map(|file| file.str_at("path")).chain(single);
        for path in paths.map(|path| path.trim_end_matches('/')).filter(|path| !path.is_empty()) {
            if let Some(&other) = earlier.iter().find(|(other, _): &&File| holds(other, path) || holds(path, other)) {
                warn(&format!(": overlapping paths: {} with {}", show((path, origin)), show(other)));
            }
            earlier.extend((earlier.len() < MAX_COMPARED).then_some((path, origin)));
        }
    }
}

/// A path, with the kind and the settings of the source that provides it.
type File<'a> = (&'a str, (&'a str, &'a serde_json::Value));

fn holds(outer: &str, inner: &str) -> bool {
    inner.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// A source as warnings name it, such as `ConfigMap "settings"`.
fn describe((kind, source): (&str, &serde_json::Value)) -> String {
    let kind = kind[..1].to_uppercase() + &kind[1..];
    match ["name", "secretName", "signerName"].into_iter().find_map(|field| source.at(field).as_str()) {
        Some(name) => format!("{kind} {name:?}"),
        None => kind,
    }
}
