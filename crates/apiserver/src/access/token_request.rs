//! Issuing a token, through `serviceaccounts/NAME/token`.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use keelson_auth::token::{Claims, Holder, ObjectRef};
use keelson_primitives::{JsonExt, Status, time};
use keelson_store::{Collection, Object};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::call::Call;
use crate::wire::body::Response;
use crate::write::Question;

pub async fn create(call: &Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let (tokens, name) = (&call.server.authn.tokens, call.target.name);
    let question = Question::of_kind(call, "authentication.k8s.io/v1", "TokenRequest")?;
    let mut request = question.read(body, keelson_kinds::default_token_request).await?;
    let account = call.stored()?;
    keelson_kinds::validate_token_request(&request, name)?;
    let uid = request.str_at("metadata.uid");
    let checks_uid = call.server.config.feature_gates.enabled("TokenRequestServiceAccountUIDValidation");
    if checks_uid && !uid.is_empty() && uid != account.uid() {
        let actual = account.uid();
        let why =
            format!("the UID in the token request ({uid}) does not match the UID of the service account ({actual})");
        return Err(Status::conflict("TokenRequest.authentication.k8s.io", name, why));
    }

    let now = Timestamp::now();
    request.set_at("metadata.name", name);
    request.set_at("metadata.uid", account.uid());
    request.set_at("metadata.creationTimestamp", time::format(now));
    if request.items_at("spec.audiences").is_empty() {
        request.set_at("spec.audiences", tokens.audiences());
    }
    question.admit(&request).await?;

    let namespace = account.namespace().to_owned();
    let mut holder = Holder { namespace, account: reference(&account), ..Holder::default() };
    if let Some(wanted) = request.opt_at("spec.boundObjectRef") {
        bind(call, wanted, &mut holder)?;
    }
    let audiences: Vec<_> = request.strings_at("spec.audiences").map(str::to_owned).collect();
    let (start, asked) = (now.as_second(), request.int_at("spec.expirationSeconds"));
    let is_for_pod_and_api = holder.pod.is_some() && audiences.iter().all(|it| tokens.audiences().contains(it));
    let (seconds, extended) = tokens.lifetimes.grant(asked, is_for_pod_and_api);
    if seconds < asked {
        call.warn(vec![format!("requested expiration of {asked} seconds shortened to {seconds} seconds")]);
        request.set_at("spec.expirationSeconds", seconds);
    }
    holder.stale_after = extended.map(|_| start + seconds);
    let valid = start..start + extended.unwrap_or(seconds);
    let claims = Claims::new(tokens.issuer(), Uuid::new_v4().to_string(), holder, audiences, valid);

    let token = tokens.sign(&claims).await?;
    let expiry = time::format(now + SignedDuration::from_secs(seconds));
    request.set_at("status", json!({"token": token, "expirationTimestamp": expiry}));
    question.answer(request)
}

fn reference(object: &Object) -> ObjectRef {
    ObjectRef { name: object.name().to_owned(), uid: object.uid().to_owned() }
}

fn bind(call: &Call<'_>, wanted: &Value, holder: &mut Holder) -> Result<(), Status> {
    let (tokens, namespace) = (&call.server.authn.tokens, call.target.namespace);
    let api_version = wanted.str_at("apiVersion");
    let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
    match (group, wanted.str_at("kind")) {
        ("", "Secret") => holder.secret = Some(reference(&*find(&tokens.secrets, "secrets", namespace, wanted)?)),
        ("", "Node") => holder.node = Some(reference(&*find(&tokens.nodes, "nodes", "", wanted)?)),
        ("", "Pod") => {
            let pod = find(&tokens.pods, "pods", namespace, wanted)?;
            let account = call.target.name;
            if pod.field("spec.serviceAccountName") != Some(account) {
                return Err(Status::bad_request(format!(
                    "cannot bind token for serviceaccount {account:?} to pod running with different \
                     serviceaccount name."
                )));
            }
            holder.node = pod.field("spec.nodeName").filter(|name| !name.is_empty()).map(|name| {
                let unregistered = || ObjectRef { name: name.to_owned(), uid: String::new() };
                tokens.nodes.get("", name).map_or_else(unregistered, |node| reference(&node))
            });
            holder.pod = Some(reference(&pod));
        }
        (_, kind) => {
            return Err(Status::bad_request(format!(
                "cannot bind token to object of type {group}/{version}, Kind={kind}"
            )));
        }
    }
    Ok(())
}

fn find(collection: &Collection, resource: &str, namespace: &str, wanted: &Value) -> Result<Arc<Object>, Status> {
    let (name, uid) = (wanted.str_at("name"), wanted.str_at("uid"));
    if name.is_empty() {
        return Err(Status::bad_request("Name parameter required."));
    }
    let object = collection.get(namespace, name).ok_or_else(|| Status::not_found(resource, name))?;
    if !uid.is_empty() && uid != object.uid() {
        let why = format!("the UID in the bound object reference ({uid}) does not match the UID in record");
        return Err(Status::conflict(wanted.str_at("kind"), name, why));
    }
    Ok(object)
}
