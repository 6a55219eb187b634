//! Makes a volume for each claim that the scheduler sent to this node, and deletes it when the claim has gone.

use std::path::{Path, PathBuf};

use keelson_client::{Client, DeleteOptions, Error, Patch, Result};
use keelson_primitives::Labels;
use keelson_reconcile::views::{ClaimView, ReclaimPolicy, StorageClassView, VolumePhase, VolumeSource, VolumeView};
use keelson_reconcile::{Cache, Caches, Controller, Key, MetaCache, ObjectRef, Pass, Recorder, View, WorkQueue, drive};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::PROVISIONER;
use super::directories::{self, Directories};

/// Keeps a volume that is deleted before its claim until its directory has been dealt with.
const FINALIZER: &str = "external-provisioner.volume.kubernetes.io/finalizer";
/// The node's label by which a volume's affinity names it.
const HOSTNAME: &str = "kubernetes.io/hostname";

struct Provisioner {
    client: Client,
    recorder: Recorder,
    node: String,
    directories: Directories,
    claims: Cache<ClaimView>,
    volumes: Cache<VolumeView>,
    classes: Cache<StorageClassView>,
}

/// Provides the volumes of the node called `node`, below its `data_dir`, until `stop`.
pub async fn provision(client: Client, caches: Caches, node: String, data_dir: PathBuf, stop: CancellationToken) {
    let provisioner = Provisioner {
        recorder: Recorder::new(client.clone(), PROVISIONER, &node),
        client,
        node,
        directories: Directories::new(&data_dir),
        claims: caches.get(),
        volumes: caches.get(),
        classes: caches.get(),
    };
    let queue = WorkQueue::default();
    let changed = queue.clone();
    let claim_changed = move |claim: &ClaimView| {
        if claim.provisioner == PROVISIONER && claim.volume_name.is_empty() {
            changed.add(claim.meta.key());
        }
    };
    let (claims, class_changed) = (provisioner.claims.by_volume(), claim_changed.clone());
    provisioner.classes.subscribe(move |_, _| claims.get(&[""]).iter().for_each(|claim| class_changed(claim)));
    provisioner.claims.subscribe(move |_, new| new.into_iter().for_each(|claim| claim_changed(claim)));
    let changed = queue.clone();
    provisioner.volumes.subscribe(move |_, new| {
        new.into_iter().filter(|new| new.provisioner == PROVISIONER).for_each(|new| changed.add(new.meta.key()));
    });
    drive(provisioner, queue, stop).await;
}

/// What a claim or its class asks for that a directory cannot give.
fn refusal(claim: &ClaimView, class: &StorageClassView) -> Option<&'static str> {
    let faults = [
        (claim.is_block, "volumeMode Block"),
        (claim.selector.is_some(), "a selector"),
        (claim.has_data_source, "a dataSource"),
        (!claim.attributes_class.is_empty(), "a volumeAttributesClassName"),
        (!class.parameters.is_empty(), "parameters"),
        (!class.mount_options.is_empty(), "mountOptions"),
        (!class.waits_for_consumer, "volumeBindingMode Immediate"),
    ];
    faults.into_iter().find_map(|(applies, fault)| applies.then_some(fault))
}

#[derive(Debug, PartialEq)]
enum Disposal {
    Keep,
    /// Lets the object go, and keeps the data.
    Forget,
    Erase,
}

fn disposal(volume: &VolumeView) -> Disposal {
    let is_unbound = volume.claim.as_ref().is_none_or(|claim| claim.uid.is_empty());
    let is_released = matches!(volume.phase, VolumePhase::Released | VolumePhase::Failed) && !is_unbound;
    let is_unwanted = volume.meta.is_terminating() && (is_released || is_unbound);
    match volume.reclaim_policy {
        ReclaimPolicy::Delete if is_released || is_unwanted => Disposal::Erase,
        _ if is_unwanted => Disposal::Forget,
        _ => Disposal::Keep,
    }
}

impl Provisioner {
    async fn provide(&self, claim: &ClaimView, pass: &mut Pass) -> Result<()> {
        let name = format!("pvc-{}", claim.meta.uid);
        let is_wanted = claim.volume_name.is_empty() && !claim.meta.is_terminating();
        let class = self.classes.get("", claim.class_name()).filter(|class| class.provisioner == PROVISIONER);
        let (Some(class), Some(path)) = (class.filter(|_| is_wanted), self.directories.path_of(&name)) else {
            return Ok(());
        };
        let complain = |why: String| {
            let message = format!("failed to provision volume with StorageClass {:?}: {why}", class.meta.name);
            self.recorder.warning(ObjectRef::of(claim), "ProvisioningFailed", message);
        };
        if let Some(feature) = refusal(claim, &class) {
            complain(format!("a local directory does not support {feature}"));
            return Ok(());
        }
        if claim.selected_node != self.node || self.volumes.get("", &name).is_some() {
            return Ok(());
        }
        let created = async {
            directories::make(path.clone()).await.map_err(|error| cannot("make", &path, &error))?;
            self.client.api(&VolumeView::RESOURCE, "").create(&self.volume_for(claim, &class, &name, &path)).await
        };
        match created.await {
            Err(error) if error.is_already_exists() => {}
            Err(error) => {
                complain(error.to_string());
                return Err(error);
            }
            Ok(reply) => {
                pass.wrote(&self.volumes, &reply)?;
                let message = format!("Successfully provisioned volume {name}");
                self.recorder.normal(ObjectRef::of(claim), "ProvisioningSucceeded", message);
            }
        }
        Ok(())
    }

    fn volume_for(&self, claim: &ClaimView, class: &StorageClassView, name: &str, path: &Path) -> Value {
        let here = json!({"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [self.node]}]});
        json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": name, "annotations": {VolumeView::PROVISIONED_BY: PROVISIONER}, "finalizers": [FINALIZER]},
            "spec": {
                "storageClassName": class.meta.name,
                "persistentVolumeReclaimPolicy": class.reclaim_policy,
                "capacity": {"storage": claim.request},
                "accessModes": claim.access_modes.names(),
                "claimRef": VolumeView::reference_to(claim),
                "local": {"path": path.to_string_lossy()},
                "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
            },
        })
    }

    /// Where a volume is, if this node made it.
    fn directory_of(&self, volume: &VolumeView) -> Option<PathBuf> {
        let path = self.directories.path_of(&volume.meta.name)?;
        let labels = Labels::from_json(&json!({HOSTNAME: self.node}));
        let is_here = volume.is_reachable_from(&self.node, &labels)
            && matches!(&volume.source, VolumeSource::Local(written) if Path::new(written) == path);
        (is_here && volume.provisioner == PROVISIONER).then_some(path)
    }

    async fn dispose(&self, cached: &VolumeView, pass: &mut Pass) -> Result<()> {
        if disposal(cached) == Disposal::Keep {
            return Ok(());
        }
        // Erasing cannot be undone, and the user may just have changed the policy or the claim.
        let (api, name) = (self.client.api(&VolumeView::RESOURCE, ""), &cached.meta.name);
        let volume: VolumeView = api.get(name).await?.json()?;
        let disposal = disposal(&volume);
        let Some(path) = self.directory_of(&volume).filter(|_| disposal != Disposal::Keep) else { return Ok(()) };
        if disposal == Disposal::Erase {
            let removed = directories::remove(path.clone()).await.map_err(|error| cannot("remove", &path, &error));
            removed.inspect_err(|error| {
                self.recorder.warning(ObjectRef::of(&volume), "VolumeFailedDelete", error.to_string())
            })?;
        }
        if !volume.meta.is_terminating() {
            api.delete(name, &DeleteOptions::with_uid(&volume.meta.uid)).await?;
            pass.deleted(&self.volumes, &volume.meta);
        } else if volume.meta.has_finalizer(FINALIZER) {
            let metadata = json!({"uid": volume.meta.uid, "$deleteFromPrimitiveList/finalizers": [FINALIZER]});
            api.patch(name, Patch::Strategic, &json!({"metadata": metadata})).await?;
        }
        Ok(())
    }
}

fn cannot(verb: &str, path: &Path, error: &std::io::Error) -> Error {
    Error::Request(format!("cannot {verb} {}: {error}", path.display()))
}

impl Controller for Provisioner {
    /// A claim's, or without a namespace a volume's.
    type Key = Key;
    const NAME: &'static str = super::NAME;

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.claims, &self.volumes, &self.classes]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        if let Some(claim) = self.claims.get(&key.namespace, &key.name) {
            self.provide(&claim, pass).await
        } else if let Some(volume) = self.volumes.get(&key.namespace, &key.name) {
            self.dispose(&volume, pass).await
        } else {
            Ok(())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_erased_only_under_the_delete_policy_and_without_a_claim() {
        #[rustfmt::skip]
        let cases = [
            ("Delete", "Bound",     "u", false, Disposal::Keep),
            ("Delete", "Bound",     "u", true,  Disposal::Keep),
            ("Delete", "Pending",   "u", true,  Disposal::Keep),
            ("Delete", "Released",  "u", false, Disposal::Erase),
            ("Delete", "Released",  "",  false, Disposal::Keep),
            ("Delete", "Available", "",  true,  Disposal::Erase),
            ("Retain", "Released",  "u", false, Disposal::Keep),
            ("Retain", "Released",  "u", true,  Disposal::Forget),
        ];
        for (policy, phase, uid, is_deleted, expected) in cases {
            let volume = json!({"metadata": {"deletionTimestamp": is_deleted.then_some("2020-01-01T00:00:00Z")},
                "spec": {"persistentVolumeReclaimPolicy": policy, "claimRef": {"uid": uid}}, "status": {"phase": phase}});
            assert_eq!(disposal(&serde_json::from_value(volume).unwrap()), expected, "{policy} {phase} {is_deleted}");
        }
    }
}
