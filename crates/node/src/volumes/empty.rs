//! `emptyDir` volumes: on the node's disk, in memory, or in huge pages.

use std::path::Path;
use std::{fs, io};

use keelson_primitives::Quantity;
use keelson_rules::Resources;

use super::{mounts, open_to_all};
use crate::pod::Pod;
use crate::pod::volume::EmptyDir;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Medium {
    Disk,
    Memory { size_bytes: Option<i64> },
    HugePages { page_bytes: i64 },
}

/// What backs the volume on a node that has `allocatable`.
pub fn medium(empty: &EmptyDir, pod: &Pod, allocatable: &Resources) -> Result<Medium, String> {
    let bytes = |size: &str| size.parse::<Quantity>().ok().map(|size| size.value());
    let requests = pod.needs.requests.other().filter(|(_, amount)| *amount > 0);
    let page_sizes: Vec<_> = requests.filter_map(|(name, _)| bytes(name.strip_prefix("hugepages-")?)).collect();
    let page_bytes = match (&*empty.medium, &page_sizes[..]) {
        ("", _) => return Ok(Medium::Disk),
        ("Memory", _) => {
            let limits = [empty.limit_bytes().unwrap_or(0), pod.needs.limits.memory, allocatable.memory];
            return Ok(Medium::Memory { size_bytes: limits.into_iter().filter(|limit| *limit > 0).min() });
        }
        ("HugePages", [_, _, ..]) => {
            return Err("medium HugePages must name a size, since the pod requests several".into());
        }
        ("HugePages", sizes) => sizes.first().copied(),
        (medium, sizes) => {
            let size = medium.strip_prefix("HugePages-").ok_or_else(|| format!("unknown storage medium {medium:?}"))?;
            bytes(size).filter(|size| sizes.contains(size))
        }
    };
    let unrequested = || format!("medium {} needs the pod to request huge pages of its size", empty.medium);
    page_bytes.map(|page_bytes| Medium::HugePages { page_bytes }).ok_or_else(unrequested)
}

pub fn set_up(path: &Path, medium: Medium, pod: &Pod, name: &str) -> io::Result<()> {
    let group = pod.spec.security_context.fs_group;
    // Options give the root its mode and group as it appears, so that a crash cannot leave it without them.
    let root = group.map_or("mode=1777".into(), |group| format!("mode=3777,gid={group}"));
    match medium {
        Medium::Memory { size_bytes } => {
            let size = size_bytes.map(|bytes| format!(",size={bytes}")).unwrap_or_default();
            mounts::ensure_mounted(path, "tmpfs", &format!("{root}{size}"))?;
        }
        Medium::HugePages { page_bytes } => {
            // hugetlbfs drops the set-group-ID bit from its options.
            if mounts::ensure_mounted(path, "hugetlbfs", &format!("{root},pagesize={page_bytes}"))? {
                open_to_all(path, group)?;
            }
        }
        Medium::Disk if path.exists() => {}
        Medium::Disk => {
            // For the same reason, a directory gets its name last.
            let draft = path.with_extension("new");
            fs::create_dir_all(&draft)?;
            open_to_all(&draft, group)?;
            fs::rename(draft, path)?;
        }
    }
    let mut mounts = pod.containers().flat_map(|(_, container)| &container.volume_mounts);
    if mounts.any(|mount| mount.name == name && !matches!(&*mount.mount_propagation, "" | "None")) {
        mounts::share(path)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;
    use serde_json::json;

    use super::*;

    #[test]
    fn the_medium_goes_by_the_volume_the_pod_and_the_node() {
        let allocatable = Resources::deserialize(json!({"memory": "900"})).unwrap();
        let (small, both) = (json!({"hugepages-2Mi": "4Mi"}), json!({"hugepages-2Mi": "4Mi", "hugepages-1Gi": "1Gi"}));
        #[rustfmt::skip]
        let cases = [
            ("",              "5",   json!({}),                "Disk"),
            ("Memory",        "0",   json!({}),                "Some(900)"),
            ("Memory",        "500", json!({"memory": "700"}), "Some(500)"),
            ("Memory",        "800", json!({"memory": "700"}), "Some(700)"),
            ("HugePages",     "0",   small.clone(),            "2097152"),
            ("HugePages",     "0",   json!({}),                "needs the pod to request"),
            ("HugePages",     "0",   both.clone(),             "must name a size"),
            ("HugePages-1Gi", "0",   both,                     "1073741824"),
            ("HugePages-1Gi", "0",   small,                    "needs the pod to request"),
            ("Tape",          "0",   json!({}),                "unknown storage medium"),
        ];
        for (name, limit, amounts, expected) in cases {
            let empty = EmptyDir::deserialize(json!({"medium": name, "sizeLimit": limit})).unwrap();
            let pod = Pod::example(
                json!({"containers": [{"name": "a", "resources": {"requests": amounts, "limits": amounts}}]}),
            );
            let outcome = format!("{:?}", medium(&empty, &pod, &allocatable));
            assert!(outcome.contains(expected), "{name} {limit} {amounts}: {outcome}");
        }
    }
}
