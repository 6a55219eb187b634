//! Finds the directory behind a claim, and readies it for a pod.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::{fs, io};

use keelson_client::Resource;
use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimPhase, ClaimView, VolumeSource, VolumeView};
use keelson_reconcile::{Meta, MetadataOnly, View};
use parking_lot::Mutex;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{check_host_path, group};
use crate::context::Context;
use crate::layout::{PodDir, pod_uids};
use crate::pod::Pod;
use crate::pod::volume::{Claim, HostPath, Volume};

const GROUP_ANNOTATION: &str = "pv.beta.kubernetes.io/gid";

/// Held from finding that no other pod has a volume until it is taken.
static TAKING: Mutex<()> = Mutex::new(());

/// What a claim stands for on this machine.
pub struct Backing {
    place: Place,
    is_single_pod: bool,
}

#[derive(Debug)]
enum Place {
    HostPath(HostPath),
    Local(PathBuf),
}

/// Reads the claim of the pod's volume `name` and what it is bound to, or says why the pod cannot use them.
pub async fn resolve(context: &Context, pod: &Pod, name: &str, source: &Claim) -> Result<Backing, String> {
    let name = source.claim_name.clone().unwrap_or_else(|| format!("{}-{name}", pod.metadata.name));
    let claim: ClaimView = read(context, &ClaimView::RESOURCE, &pod.metadata.namespace, &name).await?;
    check_claim(&claim, source.claim_name.is_none().then_some(&pod.metadata))
        .map_err(|why| format!("error processing PVC {}: {why}", claim.meta.key()))?;
    let volume: Value = read(context, &VolumeView::RESOURCE, "", &claim.volume_name).await?;
    let node: MetadataOnly = read(context, &Resource::NODES, "", &context.config.name).await?;
    let place = locate(&volume, &claim, &node.meta).map_err(|why| format!("PV {}: {why}", claim.volume_name))?;
    Ok(Backing { place, is_single_pod: claim.access_modes.is_single_pod() })
}

async fn read<T: DeserializeOwned>(context: &Context, of: &Resource, namespace: &str, name: &str) -> Result<T, String> {
    let reply = context.client.api(of, namespace).get(name).await;
    reply.and_then(|reply| reply.json()).map_err(|error| error.to_string())
}

fn check_claim(claim: &ClaimView, owner: Option<&Meta>) -> Result<(), &'static str> {
    if owner.is_some_and(|pod| claim.meta.controller().is_none_or(|owner| owner.uid != pod.uid)) {
        Err("PVC was not created for this pod (pod is not owner)")
    } else if claim.meta.is_terminating() {
        Err("PVC is being deleted")
    } else if claim.status.phase != ClaimPhase::Bound || claim.volume_name.is_empty() {
        Err("PVC is not bound")
    } else {
        Ok(())
    }
}

fn locate(written: &Value, claim: &ClaimView, node: &Meta) -> Result<Place, String> {
    let volume = VolumeView::deserialize(written).map_err(|error| error.to_string())?;
    let faults = [
        (volume.claim.as_ref().is_none_or(|named| named.uid != claim.meta.uid), "it is bound to another claim"),
        (
            !volume.is_reachable_from(&node.name, &node.labels),
            "NodeAffinity check failed: no matching NodeSelectorTerms",
        ),
        (volume.is_block, "this node does not support volumeMode Block"),
        (!written.items_at("spec.mountOptions").is_empty(), "this node does not support mountOptions"),
    ];
    if let Some((_, fault)) = faults.into_iter().find(|(applies, _)| *applies) {
        return Err(fault.into());
    }
    if written.annotation(GROUP_ANNOTATION).is_some() {
        return Err(format!("this node does not support {GROUP_ANNOTATION}; give the pod supplementalGroups"));
    }
    match volume.source {
        VolumeSource::HostPath(path) => {
            Ok(Place::HostPath(HostPath { path, kind: written.str_at("spec.hostPath.type").into() }))
        }
        VolumeSource::Local(path) => Ok(Place::Local(path.into())),
        _ => Err("this node supports only local and hostPath persistent volumes".into()),
    }
}

/// Readies the volume and links to it. Unlike a mount, a link lets no removal of the pod's files reach the data.
pub fn set_up(pods_dir: &Path, pod: &Pod, volume: &Volume, backing: &Backing) -> io::Result<()> {
    let path = match &backing.place {
        Place::HostPath(host) => {
            let path = Path::new(&host.path);
            check_host_path(path, host)?;
            path
        }
        Place::Local(path) if path.is_dir() => path,
        Place::Local(path) => return Err(io::Error::other(format!("path {} is not a directory", path.display()))),
    };
    let path = path.canonicalize()?;
    let others_have_it = || {
        let others = pod_uids(pods_dir).into_iter().filter(|uid| *uid != pod.metadata.uid);
        let mut links = others.flat_map(|uid| fs::read_dir(PodDir::new(pods_dir, &uid).claims())).flatten().flatten();
        links.any(|link| fs::read_link(link.path()).is_ok_and(|target| target == path))
    };
    let security = &pod.spec.security_context;
    // As upstream does, we leave alone a hostPath, and a volume that another pod is using under its own group.
    let is_ours_to_change = matches!(backing.place, Place::Local(_)) && !volume.is_read_only();
    if let Some(group) = security.fs_group.filter(|_| is_ours_to_change && !others_have_it()) {
        group::give(&path, group, security.fs_group_change_policy == "OnRootMismatch")?;
    }
    let _taking = TAKING.lock();
    if backing.is_single_pod && others_have_it() {
        return Err(io::Error::other(
            "volume uses the ReadWriteOncePod access mode and is already in use by another pod",
        ));
    }
    let links = PodDir::new(pods_dir, &pod.metadata.uid).claims();
    fs::create_dir_all(&links)?;
    symlink(&path, links.join(&volume.name))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_directory_of_this_node_and_this_claim_is_used() {
        let elsewhere = json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "Exists"}]}]});
        let claim = ClaimView { meta: Meta { uid: "u".into(), ..Meta::default() }, ..ClaimView::default() };
        #[rustfmt::skip]
        let cases = [
            ("spec.volumeMode",            json!("Filesystem"), "Ok(Local(\"/disk\"))"),
            ("spec.volumeMode",            json!("Block"),      "Block"),
            ("spec.claimRef.uid",          json!("other"),      "another claim"),
            ("spec.nodeAffinity.required", elsewhere,           "NodeAffinity"),
            ("spec.mountOptions",          json!(["noexec"]),   "mountOptions"),
            ("spec.local",                 Value::Null,         "only local and hostPath"),
        ];
        for (path, value, expected) in cases {
            let mut volume = json!({"metadata": {}, "spec": {"local": {"path": "/disk"}, "claimRef": {"uid": "u"}}});
            volume.set_at(path, value);
            let outcome = format!("{:?}", locate(&volume, &claim, &Meta::default()));
            assert!(outcome.contains(expected), "{path}: {outcome}");
        }
    }
}
