//! Persistent volumes, their claims and classes, and the rules by which a claim is matched to a volume.

mod claim;
mod class;
mod matching;
mod pod_volumes;
mod volume;

use keelson_primitives::Labels;
use serde::Deserialize;
use serde_json::Value;

pub use claim::{ClaimPhase, ClaimStatus, ClaimView};
pub use class::StorageClassView;
pub use matching::AccessModes;
pub(super) use pod_volumes::PodVolume;
pub use pod_volumes::{Disk, PodClaim, PodVolumes};
pub use volume::{ClaimRef, ReclaimPolicy, VolumePhase, VolumeSource, VolumeView};

use crate::Annotated;

/// An object's top level. The three views take what they need from the trees and drop the rest.
#[derive(Deserialize)]
struct Written {
    metadata: Annotated<Labels>,
    #[serde(default)]
    spec: Value,
    #[serde(default)]
    status: Value,
}
