//! A node gets a token only for one of its pods, and only for an audience that the pod asks for.

use keelson_auth::Access;
use keelson_primitives::{JsonExt, Status};
use serde_json::Value;

use super::Write;
use crate::Lookup;

pub async fn check(write: &Write<'_>, restricts_audiences: bool) -> Result<(), Status> {
    let bound = write.object.at("spec.boundObjectRef");
    let [api_version, kind, name, uid] = ["apiVersion", "kind", "name", "uid"].map(|key| bound.str_at(key));
    let is_for_pod = api_version == "v1" && kind == "Pod" && !name.is_empty();
    write.require(is_for_pod, || "node requested token not bound to a pod".into())?;
    write.require(!uid.is_empty(), || "node requested token with a pod binding without a uid".into())?;
    let pod = write.pod(name)?;
    let actual = pod.str_at("metadata.uid");
    write.require(uid == actual, || {
        format!("the UID in the bound object reference ({uid}) does not match the UID in record ({actual})")
    })?;
    let is_own = pod.str_at("spec.nodeName") == write.node;
    write.require(is_own, || "node requested token bound to a pod scheduled on a different node".into())?;
    if restricts_audiences { check_audience(write, &pod).await } else { Ok(()) }
}

async fn check_audience(write: &Write<'_>, pod: &Value) -> Result<(), Status> {
    let (request, audiences) = (write.request, write.object.items_at("spec.audiences"));
    write.require(audiences.len() <= 1, || "node may only request 0 or 1 audiences".into())?;
    let audience = audiences.first().and_then(Value::as_str).unwrap_or_default();
    if pod.items_at("spec.volumes").iter().any(|volume| asks_for(audience, volume, pod, request.cluster)) {
        return Ok(());
    }
    let access = Access {
        verb: "request-serviceaccounts-token-audience",
        version: "v1",
        // The API server's own audience has no name, so only a wildcard grants it.
        resource: if audience.is_empty() { "*" } else { audience },
        namespace: request.namespace,
        // A token can be bound to a pod only for the pod's own account.
        name: pod.str_at("spec.serviceAccountName"),
        ..Access::default()
    };
    write.require(request.origin.authorize(&access).await.is_ok(), || {
        let user = &request.user.name;
        format!(
            "audience {audience:?} not found in pod spec volume, {user} is not authorized to request tokens for this \
             audience"
        )
    })
}

/// Whether the volume projects a token for `audience`, or has a CSI driver that is given one.
fn asks_for(audience: &str, volume: &Value, pod: &Value, cluster: &dyn Lookup) -> bool {
    let is_wanted = |token: &Value| token.str_at("audience") == audience;
    let mut projected = volume.items_at("projected.sources").iter().filter_map(|it| it.opt_at("serviceAccountToken"));
    projected.any(is_wanted)
        || driver_of(volume, pod, cluster)
            .and_then(|driver| cluster.get("csidrivers.storage.k8s.io", "", &driver))
            .is_some_and(|driver| driver.items_at("spec.tokenRequests").iter().any(is_wanted))
}

fn driver_of(volume: &Value, pod: &Value, cluster: &dyn Lookup) -> Option<String> {
    if let Some(inline) = volume.opt_at("csi") {
        return Some(inline.str_at("driver").to_owned());
    }
    let claim = match volume.opt_at("ephemeral") {
        Some(_) => format!("{}-{}", pod.name(), volume.str_at("name")),
        None => volume.opt_at("persistentVolumeClaim")?.str_at("claimName").to_owned(),
    };
    let claim = cluster.get("persistentvolumeclaims", pod.namespace(), &claim)?;
    let bound = cluster.get("persistentvolumes", "", claim.str_at("spec.volumeName"))?;
    Some(bound.opt_at("spec.csi")?.str_at("driver").to_owned())
}
