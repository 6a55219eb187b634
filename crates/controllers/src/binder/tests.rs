//! Runs the planner and its edits to a standstill, as a binder that restarts after every write would.

use keelson_primitives::JsonExt;
use keelson_reconcile::views::{ClaimView, StorageClassView, VolumeView};
use serde::Deserialize;
use serde_json::{Value, json};

use super::edits;
use super::plan::{self, Notice, Step, Surroundings};

type Changes<'a> = &'a [(&'a str, Value)];

fn changed(mut object: Value, changes: Changes<'_>) -> Value {
    changes.iter().for_each(|(path, value)| object.set_at(path, value.clone()));
    object
}

/// Says where a claim and a volume come to rest, and the reason of the last event.
fn settle(claim: Changes<'_>, volume: Changes<'_>) -> String {
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let spec = json!({"storageClassName": "", "accessModes": modes, "resources": {"requests": size}});
    let mut claim = changed(json!({"metadata": {"namespace": "ns", "name": "c", "uid": "u"}, "spec": spec}), claim);
    let spec = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": "/tmp/v"}});
    let mut volume = changed(json!({"metadata": {"name": "v"}, "spec": spec}), volume);
    let classes = [
        json!({"metadata": {"name": "late"}, "provisioner": "a.io/b", "volumeBindingMode": "WaitForFirstConsumer"}),
        json!({"metadata": {"name": "usual", "annotations": {StorageClassView::IS_DEFAULT[0]: "true"}}, "provisioner": "a.io/b"}),
    ];
    let classes = classes.map(|class| StorageClassView::deserialize(class).unwrap());
    let mut last = "";
    for _ in 0..9 {
        let views = (ClaimView::deserialize(&claim).unwrap(), VolumeView::deserialize(&volume).unwrap());
        let around = Surroundings { volumes: vec![&views.1], classes: classes.iter().collect(), waiting_pods: vec![] };
        let mut plan = plan::for_volume(&views.1, Some(&views.0));
        if plan.step.is_none() {
            plan = plan::for_claim(&views.0, &around);
        }
        if let Some(Notice::Normal(reason, _) | Notice::Warning(reason, _)) = plan.notice {
            last = reason;
        }
        match &plan.step {
            None => return format!("{:?} {:?} {last}", views.0.status.phase, views.1.phase).trim().to_owned(),
            Some(Step::Delete(_, path)) => return format!("delete {path}"),
            Some(step @ (Step::Reserve(..) | Step::Unreserve(_) | Step::MarkVolume(..))) => {
                edits::apply(step, &mut volume)
            }
            Some(step) => edits::apply(step, &mut claim),
        }
    }
    panic!("never settles: {claim} {volume}");
}

#[test]
fn claims_and_volumes_come_to_rest() {
    let class = |name: &str| ("spec.storageClassName", json!(name));
    let wants = |name: &str| ("spec.volumeName", json!(name));
    let names = |uid: &str| ("spec.claimRef", json!({"namespace": "ns", "name": "c", "uid": uid}));
    let policy = |name: &str| ("spec.persistentVolumeReclaimPolicy", json!(name));
    let marked = |name: &str| ("metadata.annotations", json!({name: "yes"}));
    let (was_bound, unset) = (marked(ClaimView::BIND_COMPLETED), ("spec.storageClassName", Value::Null));
    #[rustfmt::skip]
    let cases: [(&str, Changes<'_>, Changes<'_>, &str); 20] = [
        ("a fit",             &[],                             &[],                     "Bound Bound"),
        ("half bound",        &[],                             &[names("u")],           "Bound Bound"),
        ("reserved",          &[class("late")],                &[names("")],            "Bound Bound"),
        ("asked for",         &[wants("v")],                   &[],                     "Bound Bound"),
        ("asked for, unfit",  &[wants("v")],                   &[class("x")],           "Pending Available VolumeMismatch"),
        ("asked for, taken",  &[wants("v")],                   &[names("old")],         "Pending Released FailedBinding"),
        ("no fit",            &[],                             &[class("x")],           "Pending Available FailedBinding"),
        ("no such class",     &[class("x")],                   &[],                     "Pending Available ProvisioningFailed"),
        ("late",              &[class("late")],                &[class("late")],        "Pending Available WaitForFirstConsumer"),
        ("node chosen",       &[class("late"), marked(ClaimView::SELECTED_NODE)], &[],  "Pending Available ExternalProvisioning"),
        ("default class",     &[unset],                        &[class("usual")],       "Bound Bound"),
        ("volume gone",       &[wants("w"), was_bound.clone()], &[],                    "Lost Available ClaimLost"),
        ("volume stolen",     &[wants("v"), was_bound.clone()], &[names("old")],        "Lost Released ClaimMisbound"),
        ("reference cleared", &[wants("v"), was_bound],        &[],                     "Bound Bound"),
        ("bound elsewhere",   &[wants("w")], &[names("u"), marked(VolumeView::BOUND_BY_CONTROLLER)],                "Pending Available"),
        ("deleted",           &[wants("w")], &[names("old"), policy("Delete")],                                     "delete /tmp/v"),
        ("another's to do",   &[wants("w")], &[names("old"), policy("Delete"), marked(VolumeView::PROVISIONED_BY)], "Pending Released"),
        ("surplus",           &[wants("w")], &[names("u"), policy("Delete"), marked(VolumeView::PROVISIONED_BY)],   "Pending Released"),
        ("not scratch",       &[wants("w")], &[names("old"), policy("Delete"), ("spec.hostPath.path", json!("/v"))], "Pending Failed VolumeFailedDelete"),
        ("recycled",          &[wants("w")], &[names("old"), policy("Recycle")],                                    "Pending Failed VolumeFailedRecycle"),
    ];
    for (rule, claim, volume, expected) in cases {
        assert_eq!(settle(claim, volume), expected, "{rule}");
    }
}
