//! Decides the next write for a claim or a volume.
//!
//! A binding takes four writes: the volume's spec, its status, the claim's spec, its status. Each follows from the
//! objects alone, so a crash between two loses nothing. The first fails if another claim got there first.

use compact_str::CompactString;
use keelson_reconcile::views::{
    ClaimPhase, ClaimView, ReclaimPolicy, StorageClassView, VolumePhase, VolumeSource, VolumeView,
};

use super::scratch;

/// Provisioners with this prefix were built into upstream's controller. No other process answers to them.
const BUILT_IN: &str = "kubernetes.io/";

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    /// Points the volume at the claim.
    Reserve(&'a VolumeView, &'a ClaimView),
    /// Undoes that.
    Unreserve(&'a VolumeView),
    /// Sets the volume's phase, with a message.
    MarkVolume(&'a VolumeView, VolumePhase, String),
    /// Removes the directory, then the volume.
    Delete(&'a VolumeView, &'a str),
    /// Points the claim at the volume.
    Bind(&'a ClaimView, &'a VolumeView),
    MarkBound(&'a ClaimView, &'a VolumeView),
    MarkUnbound(&'a ClaimView, ClaimPhase),
    AssignClass(&'a ClaimView, &'a str),
    AskProvisioner(&'a ClaimView, &'a str),
}

/// An event's reason and message.
#[derive(Debug, PartialEq)]
pub enum Notice {
    Normal(&'static str, String),
    Warning(&'static str, String),
}

/// The event is recorded once the step, if any, has been taken.
#[derive(Debug, Default, PartialEq)]
pub struct Plan<'a> {
    pub step: Option<Step<'a>>,
    pub notice: Option<Notice>,
}

impl<'a> From<Step<'a>> for Plan<'a> {
    fn from(step: Step<'a>) -> Self {
        Self { step: Some(step), notice: None }
    }
}

/// What bears on a claim.
#[derive(Default)]
pub struct Surroundings<'a> {
    /// The volume that the claim names. If it names none, those that name it and the free ones of its class.
    pub volumes: Vec<&'a VolumeView>,
    pub classes: Vec<&'a StorageClassView>,
    /// The pods without a node that use it.
    pub waiting_pods: Vec<CompactString>,
}

pub fn for_claim<'a>(claim: &'a ClaimView, around: &Surroundings<'a>) -> Plan<'a> {
    let named = around.volumes.iter().copied().find(|volume| volume.meta.name == claim.volume_name);
    let lost = |reason, message: &str| match claim.status.phase {
        ClaimPhase::Lost => Plan::default(),
        _ => Plan {
            step: Some(Step::MarkUnbound(claim, ClaimPhase::Lost)),
            notice: Some(Notice::Warning(reason, message.to_owned())),
        },
    };
    match named {
        None if claim.bind_completed => {
            lost("ClaimLost", "Bound claim has lost its PersistentVolume. Data on the volume is lost!")
        }
        None if claim.volume_name.is_empty() => seek(claim, around),
        None => pending(claim, None),
        Some(volume) if claim.is_named_by(volume) => bind(claim, volume),
        Some(volume) => match (&volume.claim, claim.bind_completed, claim.mismatch(volume)) {
            (None, true, _) | (None, _, None) => bind(claim, volume),
            (None, false, Some(fault)) => {
                let message = format!("Cannot bind to requested volume {:?}: {fault}", volume.meta.name);
                pending(claim, Some(Notice::Warning("VolumeMismatch", message)))
            }
            (Some(_), true, _) => {
                lost("ClaimMisbound", "Two claims are bound to the same volume, this one is bound incorrectly")
            }
            (Some(_), false, _) => {
                let message = format!("volume {:?} already bound to a different claim.", volume.meta.name);
                pending(claim, Some(Notice::Warning("FailedBinding", message)))
            }
        },
    }
}

fn pending(claim: &ClaimView, notice: Option<Notice>) -> Plan<'_> {
    Plan {
        step: (claim.status.phase != ClaimPhase::Pending).then_some(Step::MarkUnbound(claim, ClaimPhase::Pending)),
        notice,
    }
}

fn bind<'a>(claim: &'a ClaimView, volume: &'a VolumeView) -> Plan<'a> {
    if volume.claim.as_ref().is_none_or(|named| named.uid != claim.meta.uid) {
        Step::Reserve(volume, claim).into()
    } else if volume.phase != VolumePhase::Bound {
        Step::MarkVolume(volume, VolumePhase::Bound, String::new()).into()
    } else if !claim.is_bound() {
        Step::Bind(claim, volume).into()
    } else if claim.status.phase != ClaimPhase::Bound || claim.status.access_modes != volume.access_modes {
        Step::MarkBound(claim, volume).into()
    } else {
        Plan::default()
    }
}

/// Finds a volume for a claim that names none, or arranges for one to be made.
fn seek<'a>(claim: &'a ClaimView, around: &Surroundings<'a>) -> Plan<'a> {
    let (volumes, classes) = (around.volumes.iter().copied(), around.classes.iter().copied());
    let class = classes.clone().find(|class| class.meta.name == claim.class_name());
    let is_late = class.is_some_and(|class| class.waits_for_consumer);
    // Of several reservations, the one whose binding has gone furthest is finished.
    let progress = |volume: &&'a VolumeView| {
        let is_only_reserved = volume.claim.as_ref().is_none_or(|named| named.uid.is_empty());
        (volume.phase != VolumePhase::Bound, is_only_reserved, &volume.meta.name)
    };
    let reserved = volumes.clone().filter(|volume| claim.has_reserved(volume)).min_by_key(progress);
    // A claim that is about to go must not use up a volume.
    if claim.meta.is_terminating() && reserved.is_none() {
        return Plan::default();
    }
    if let Some(volume) = reserved.or_else(|| claim.best_fit(volumes).filter(|_| !is_late)) {
        return bind(claim, volume);
    }
    if let Some(default) = StorageClassView::default_of(classes).filter(|_| claim.class.is_none()) {
        return Step::AssignClass(claim, &default.meta.name).into();
    }
    let notice = match class {
        _ if is_late && claim.selected_node.is_empty() => match &around.waiting_pods[..] {
            [] => {
                Notice::Normal("WaitForFirstConsumer", "waiting for first consumer to be created before binding".into())
            }
            [pod] => Notice::Normal("WaitForPodScheduled", format!("waiting for pod {pod} to be scheduled")),
            pods => {
                Notice::Normal("WaitForPodScheduled", format!("waiting for pods {} to be scheduled", pods.join(",")))
            }
        },
        None if claim.class_name().is_empty() => Notice::Normal(
            "FailedBinding",
            "no persistent volumes available for this claim and no storage class is set".into(),
        ),
        None => Notice::Warning(
            "ProvisioningFailed",
            format!("storageclass.storage.k8s.io {:?} not found", claim.class_name()),
        ),
        Some(class) if class.provisioner.starts_with(BUILT_IN) => {
            Notice::Warning("ProvisioningFailed", format!("no volume plugin matched name: {}", class.provisioner))
        }
        Some(class) if claim.provisioner != class.provisioner => {
            return Step::AskProvisioner(claim, &class.provisioner).into();
        }
        Some(class) => Notice::Normal(
            "ExternalProvisioning",
            format!("Waiting for a volume to be created by the external provisioner '{}'", class.provisioner),
        ),
    };
    pending(claim, Some(notice))
}

/// `claim` is the one with the name that the volume refers to.
pub fn for_volume<'a>(volume: &'a VolumeView, claim: Option<&ClaimView>) -> Plan<'a> {
    let Some(named) = volume.claim.as_ref().filter(|named| !named.uid.is_empty()) else {
        return mark(volume, VolumePhase::Available);
    };
    match claim.filter(|claim| claim.meta.uid == named.uid) {
        None => reclaim(volume),
        Some(claim) if claim.volume_name == volume.meta.name => mark(volume, VolumePhase::Bound),
        Some(claim) if claim.volume_name.is_empty() => {
            let message = format!("Cannot bind PersistentVolumeClaim {:?}: incompatible volumeMode", claim.meta.name);
            let notice = (claim.is_block != volume.is_block).then_some(Notice::Warning("VolumeMismatch", message));
            Plan { step: None, notice }
        }
        // The claim took another volume, so one that was made for it is surplus.
        Some(_) if !volume.provisioner.is_empty() && volume.reclaim_policy == ReclaimPolicy::Delete => reclaim(volume),
        Some(_) => Step::Unreserve(volume).into(),
    }
}

fn mark(volume: &VolumeView, phase: VolumePhase) -> Plan<'_> {
    Plan { step: (volume.phase != phase).then_some(Step::MarkVolume(volume, phase, String::new())), notice: None }
}

fn reclaim(volume: &VolumeView) -> Plan<'_> {
    if !matches!(volume.phase, VolumePhase::Released | VolumePhase::Failed) {
        return mark(volume, VolumePhase::Released);
    }
    let is_external = !volume.provisioner.is_empty() && !volume.provisioner.starts_with(BUILT_IN);
    let (reason, message) = match (volume.reclaim_policy, &volume.source) {
        (ReclaimPolicy::Retain, _) | (ReclaimPolicy::Delete, VolumeSource::Csi { .. }) => return Plan::default(),
        (ReclaimPolicy::Delete, _) if is_external => return Plan::default(),
        (ReclaimPolicy::Delete, VolumeSource::HostPath(path)) if scratch::contains(path) => {
            return Step::Delete(volume, path).into();
        }
        (ReclaimPolicy::Delete, VolumeSource::HostPath(path)) => {
            ("VolumeFailedDelete", format!("host_path deleter only supports /tmp/.+ but received provided {path}"))
        }
        (ReclaimPolicy::Delete, _) => ("VolumeFailedDelete", "no deletable volume plugin matched".into()),
        (ReclaimPolicy::Recycle, _) => {
            ("VolumeFailedRecycle", "the Recycle policy is not supported; use Retain or Delete".into())
        }
    };
    fail(volume, reason, message)
}

/// Says once that a volume cannot be reclaimed.
pub fn fail<'a>(volume: &'a VolumeView, reason: &'static str, message: String) -> Plan<'a> {
    if volume.phase == VolumePhase::Failed {
        return Plan::default();
    }
    let notice = Some(Notice::Warning(reason, message.clone()));
    Plan { step: Some(Step::MarkVolume(volume, VolumePhase::Failed, message)), notice }
}
