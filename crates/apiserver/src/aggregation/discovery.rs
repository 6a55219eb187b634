//! The server's own lists of groups, with the extensions merged in.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;
use keelson_primitives::JsonExt;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Aggregator;
use super::extension::Extension;
use crate::discovery::Document;
use crate::local_apis::{self, Priority};

/// The last merge, with the generation of the table and the hash of the local document that went into it.
pub type Cache = Mutex<Option<(u64, String, Arc<Merged>)>>;

/// The documents that differ from the server's own. Paths have no leading slash.
pub struct Merged {
    /// The aggregated form of `/apis`.
    pub aggregated: Document,
    /// `apis` and each `apis/GROUP`.
    pub legacy: BTreeMap<String, Bytes>,
}

/// One version of one group, as aggregated discovery has it.
struct Entry {
    group: String,
    priority: Priority,
    version: Value,
}

impl Aggregator {
    /// `None` without extensions. `local` is the server's own aggregated document.
    pub fn discovery(&self, local: &Document) -> Option<Arc<Merged>> {
        if !self.has_extensions() {
            return None;
        }
        let (mut cache, generation) = (self.merged.lock(), self.table.generation());
        if let Some((_, _, merged)) = cache.as_ref().filter(|it| it.0 == generation && it.1 == local.hash) {
            return Some(merged.clone());
        }
        let remote = self.table.all().iter().map(|extension| entry(extension)).collect();
        let merged = Arc::new(encode(merge(serde_json::from_slice(&local.bytes).ok()?, remote)));
        *cache = Some((generation, local.hash.clone(), merged.clone()));
        Some(merged)
    }

    /// The paths of the extensions' groups and versions.
    pub fn paths(&self) -> Vec<String> {
        self.table.all().iter().flat_map(|it| [format!("apis/{}", it.group), it.root()]).collect()
    }
}

fn entry(extension: &Extension) -> Entry {
    let (is_available, description) = (extension.is_available(), extension.description.lock());
    let freshness = if is_available && description.is_current { "Current" } else { "Stale" };
    let mut version = json!({"version": extension.version, "freshness": freshness});
    if !description.resources.is_empty() {
        version["resources"] = json!(description.resources);
    }
    let spec = &extension.spec;
    let priority = Priority { group: spec.int_at("groupPriorityMinimum"), version: spec.int_at("versionPriority") };
    Entry { group: extension.group.clone(), priority, version }
}

/// A group ranks as its highest version asks. An extension displaces a local version of the same name.
fn merge(mut list: Value, mut entries: Vec<Entry>) -> Value {
    for mut local in std::mem::take(list.ensure_array("items")) {
        for version in std::mem::take(local.ensure_array("versions")) {
            let (group, name) = (local.name(), version.str_at("version"));
            if !entries.iter().any(|it| it.group == group && it.version["version"] == name) {
                entries.push(Entry { group: group.to_owned(), priority: local_apis::priority(group, name), version });
            }
        }
    }
    entries.sort_by_cached_key(|entry| {
        let name = entry.version.str_at("version");
        (Reverse(entry.priority.version), Reverse(maturity(name)), name.to_owned())
    });
    let mut groups = BTreeMap::<String, (i64, Vec<Value>)>::new();
    for Entry { group, priority, version } in entries {
        let (highest, versions) = groups.entry(group).or_default();
        *highest = priority.group.max(*highest);
        versions.push(version);
    }
    let mut groups: Vec<_> = groups.into_iter().collect();
    groups.sort_by_key(|(_, (priority, _))| Reverse(*priority));
    let group = |(name, (_, versions))| json!({"metadata": {"name": name}, "versions": versions});
    list["items"] = groups.into_iter().map(group).collect();
    list
}

/// Orders versions such as `v2beta1`: stable over beta over alpha, then by number. Any other name is lowest.
fn maturity(version: &str) -> Option<(u8, u64, u64)> {
    let numbers = version.strip_prefix('v')?;
    for (stage, word) in [(0, "alpha"), (1, "beta")] {
        if let Some((major, minor)) = numbers.split_once(word) {
            return Some((stage, major.parse().ok()?, minor.parse().ok()?));
        }
    }
    Some((2, numbers.parse().ok()?, 0))
}

fn encode(list: Value) -> Merged {
    let legacy_group = |group: &Value| {
        let names = group.items_at("versions").iter().map(|version| version.str_at("version"));
        let versions: Value =
            names.map(|name| json!({"groupVersion": format!("{}/{name}", group.name()), "version": name})).collect();
        json!({"name": group.name(), "preferredVersion": versions[0], "versions": versions})
    };
    let groups: Vec<_> = list.items_at("items").iter().map(legacy_group).collect();
    let all = json!({"kind": "APIGroupList", "apiVersion": "v1", "groups": groups});
    let mut legacy = BTreeMap::from([("apis".to_owned(), all.to_string().into())]);
    for mut group in groups {
        group.set_at("kind", "APIGroup");
        group.set_at("apiVersion", "v1");
        legacy.insert(format!("apis/{}", group.str_at("name")), group.to_string().into());
    }
    let bytes = Bytes::from(list.to_string());
    Merged { aggregated: Document { hash: fingerprint(&bytes), bytes }, legacy }
}

/// For an ETag.
pub(super) fn fingerprint(content: &impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("{:016X}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn priorities_order_groups_and_versions() {
        let local = ["apiregistration.k8s.io", "apps", "custom.io"]
            .map(|name| json!({"metadata": {"name": name}, "versions": [{"version": "v1"}]}));
        #[rustfmt::skip]
        let remote = [
            ("low.io", "odd", 1, 5), ("low.io", "v1beta2", 1, 5), ("low.io", "v1beta10", 1, 5), ("low.io", "v1", 1, 5),
            ("low.io", "v1alpha1", 1, 6), ("top.io", "v1", 20_000, 1), ("top.io", "v2", 1, 1), ("a.io", "v1", 1000, 1),
            ("custom.io", "v1", 1000, 1),
        ];
        let remote = remote.map(|(name, version, group, rank)| Entry {
            group: name.to_owned(),
            priority: Priority { group, version: rank },
            version: json!({"version": version}),
        });
        let merged = merge(json!({"items": local}), remote.into());
        let line = |group: &Value| {
            let versions = group.items_at("versions").iter().map(|it| it.str_at("version"));
            [group.name()].into_iter().chain(versions).collect::<Vec<_>>().join(" ")
        };
        let expected = "apiregistration.k8s.io v1, top.io v2 v1, apps v1, a.io v1, custom.io v1, \
            low.io v1alpha1 v1 v1beta10 v1beta2 odd";
        assert_eq!(merged.items_at("items").iter().map(line).collect::<Vec<_>>().join(", "), expected);
    }
}
