//! What each of the binder's steps changes in its object.

use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimPhase, ClaimView, VolumeView};
use serde_json::Value;

use super::plan::Step;

pub fn apply(step: &Step<'_>, object: &mut Value) {
    match *step {
        Step::Reserve(volume, claim) => {
            object.set_at("spec.claimRef", VolumeView::reference_to(claim));
            if volume.claim.is_none() {
                annotate(object, VolumeView::BOUND_BY_CONTROLLER, "yes");
            }
        }
        Step::Unreserve(volume) if volume.bound_by_controller => {
            object.remove_at("spec.claimRef");
            if let Some(annotations) = object.at_mut("metadata.annotations").and_then(Value::as_object_mut) {
                annotations.remove(VolumeView::BOUND_BY_CONTROLLER);
            }
        }
        // A user's reservation stands.
        Step::Unreserve(_) => drop(object.remove_at("spec.claimRef.uid")),
        Step::MarkVolume(_, phase, ref message) => {
            object.set_at("status.phase", format!("{phase:?}"));
            object.set_at("status.message", message.as_str());
        }
        Step::Delete(..) => {}
        Step::Bind(claim, volume) => {
            object.set_at("spec.volumeName", volume.meta.name.as_str());
            annotate(object, ClaimView::BIND_COMPLETED, "yes");
            if claim.volume_name.is_empty() {
                annotate(object, VolumeView::BOUND_BY_CONTROLLER, "yes");
            }
        }
        Step::MarkBound(claim, volume) => {
            object.set_at("status.phase", "Bound");
            object.set_at("status.accessModes", volume.access_modes.names());
            // Afterwards these belong to whoever resizes or modifies the volume.
            if claim.status.phase != ClaimPhase::Bound {
                object.set_at("status.capacity.storage", volume.capacity.to_string());
            }
            if claim.status.phase == ClaimPhase::Pending && !volume.attributes_class.is_empty() {
                object.set_at("status.currentVolumeAttributesClassName", volume.attributes_class.as_str());
            }
        }
        Step::MarkUnbound(_, phase) => {
            object.set_at("status.phase", format!("{phase:?}"));
            for path in ["status.accessModes", "status.capacity", "status.currentVolumeAttributesClassName"] {
                object.remove_at(path);
            }
        }
        Step::AssignClass(_, class) => object.set_at("spec.storageClassName", class),
        Step::AskProvisioner(_, provisioner) => {
            ClaimView::PROVISIONER.iter().for_each(|name| annotate(object, name, provisioner));
        }
    }
}

fn annotate(object: &mut Value, name: &str, value: &str) {
    object["metadata"]["annotations"][name] = value.into();
}
