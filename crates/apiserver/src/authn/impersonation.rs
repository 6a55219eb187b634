//! Lets a user act as another: for the requests that a constrained grant names, or for all with `impersonate`.

use http::HeaderMap;
use keelson_auth::{Access, Constraint, Impersonation, UserInfo};
use keelson_primitives::Status;

use super::remove_headers;
use crate::server::Shared;

/// Whom a request continues as.
pub struct Acting {
    pub user: UserInfo,
    /// The verb of the constrained grant that allowed it.
    pub constraint: Option<&'static str>,
}

/// Takes the `Impersonate-*` headers out of a request, so that nothing passes them on.
pub fn take_impersonation(headers: &mut HeaderMap) -> Result<Option<Impersonation>, Status> {
    let wanted = Impersonation::from_headers(headers).map_err(|error| Status::bad_request(error.to_string()))?;
    remove_headers(headers, |name| name.starts_with("impersonate-"));
    Ok(wanted)
}

/// Checks that `user` may make `request` as `wanted`. Whether `wanted` may make it is for the caller to check.
pub async fn impersonate(
    server: &Shared,
    user: &UserInfo,
    wanted: Impersonation,
    request: &Access<'_>,
) -> Result<Acting, Status> {
    // First, so that a grant of every verb does not turn a node's name into a member of `system:nodes` unasked.
    let Err(refusal) = check_all(server, user, wanted.needs()).await else {
        return Ok(Acting { user: wanted.into_user(), constraint: None });
    };
    let is_enabled = server.config.feature_gates.enabled("ConstrainedImpersonation");
    let constraints: &[Constraint] = if is_enabled { wanted.constraints(user) } else { &[] };
    let mut nearest_miss = None;
    for constraint in constraints {
        let verb = constraint.verb_on(request.verb);
        if server.authorizer.check(user, &Access { verb: &verb, ..*request }).await.is_err() {
            continue;
        }
        match check_all(server, user, wanted.needs_under(*constraint)).await {
            Ok(()) => return Ok(Acting { user: wanted.into_constrained_user(), constraint: Some(constraint.verb()) }),
            Err(refusal) => nearest_miss = nearest_miss.or(Some(refusal)),
        }
    }
    Err(nearest_miss.unwrap_or(refusal))
}

async fn check_all(server: &Shared, user: &UserInfo, needs: Vec<Access<'_>>) -> Result<(), Status> {
    for access in &needs {
        server.authorizer.check(user, access).await?;
    }
    Ok(())
}
