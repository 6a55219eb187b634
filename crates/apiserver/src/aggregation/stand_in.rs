//! The APIService of the built-in `metrics.k8s.io`, which must not stand in the way of a real metrics server.
//!
//! Upstream has no such object, so installers expect its name to be free.

use std::sync::Arc;

use http::header::USER_AGENT;
use keelson_primitives::{JsonExt, Status};
use keelson_store::Object;

use super::API_SERVICES;
use crate::call::Call;
use crate::local_apis::{AUTOMANAGED, METRICS};
use crate::wire::body::Response;
use crate::wire::media;
use crate::write;

fn stored(call: &Call<'_>) -> Option<Arc<Object>> {
    let stored = call.served.collection.get("", METRICS)?;
    (stored.labels().get(AUTOMANAGED).is_some() && !stored.to_value().has("spec.service")).then_some(stored)
}

/// Whether the request names the stand-in. An apply that does meets no conflict, as if it were a create.
pub fn is_target(call: &Call<'_>) -> bool {
    call.target.name == METRICS && call.served.name == API_SERVICES && stored(call).is_some()
}

/// Whether a get must find nothing. Helm refuses to install a chart if one of its objects exists outside the release.
pub fn is_hidden(call: &Call<'_>) -> bool {
    is_target(call)
        && media::header(call.headers, USER_AGENT).get(..4).is_some_and(|agent| agent.eq_ignore_ascii_case("helm"))
}

/// Creates an APIService. One that fails only because the stand-in has its name replaces the stand-in.
pub async fn create(call: &Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let mut refusal = match write::create(call, body).await {
        Err(refusal) if refusal.is_already_exists() && call.query.get("dryRun").is_none() => refusal,
        outcome => return outcome,
    };
    // Whoever restores local APIServices creates them with this held, and must not wait for itself.
    if refusal.details_mut().name != METRICS || call.user.name == "system:apiserver" {
        return Err(refusal);
    }
    let _turn = call.server.aggregator.upkeep.lock().await;
    let Some(stand_in) = stored(call) else { return Err(refusal) };
    call.server.store.commit(vec![call.served.collection.delete(&stand_in)]).await.map_err(|_| refusal)?;
    write::create(call, body).await
}
