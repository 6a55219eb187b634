//! Deleting a pod within its disruption budget, through `pods/NAME/eviction`.

use keelson_admission::Operation;
use keelson_primitives::time::{self, Timestamp};
use keelson_primitives::{FieldErrors, JsonExt, Status};
use keelson_store::Filter;
use serde_json::Value;

use super::commit::{Failure, commit, until_won};
use super::decode::{Expected, parse};
use super::delete_options::DeleteOptions;
use super::deletion::{Verdict, decide};
use super::options::WriteOptions;
use super::subject::place;
use crate::call::Call;
use crate::wire::body::Response;
use crate::wire::encode::{self, builtin_type};
use crate::wire::media::Encoding;

const VERSION: &str = "policy/v1";
const KIND: &str = "Eviction";

pub async fn evict(call: &Call<'_>, body: &[u8]) -> Result<Response, Status> {
    let options = WriteOptions::parse(call, "CreateOptions", FieldErrors::new())?;
    let expected = Expected { api_version: VERSION, kind: KIND, ty: builtin_type(VERSION, KIND)? };
    let mut eviction = decode(call, expected, body, &options)?;
    let dry_run = options.dry_run || DeleteOptions::embedded(eviction.at("deleteOptions"))?.dry_run;

    let admission = call.admission(Operation::Create, call.target.name, None, dry_run);
    call.mutate(&admission, &mut eviction, &|eviction| expected.restore(call, eviction)).await?;
    call.validate(&admission, &eviction).await?;
    let deletion = DeleteOptions { dry_run, ..DeleteOptions::embedded(eviction.at("deleteOptions"))? };
    until_won(call, || attempt(call, &deletion)).await?;
    Ok(encode::status(call.accepted.encoding, &Status::success(201)))
}

fn decode(call: &Call<'_>, expected: Expected<'_>, body: &[u8], options: &WriteOptions) -> Result<Value, Status> {
    let parsed = parse(Encoding::of_body(call.headers)?, body, VERSION, KIND);
    let mut parsed = parsed.map_err(|error| expected.malformed(&error.to_string()))?;
    let eviction = &mut parsed.value;
    // Older clients send the beta version, which has the same fields.
    if eviction.str_at("apiVersion") == "policy/v1beta1" {
        eviction.set_at("apiVersion", VERSION);
    }
    let conformed = expected.conform(call, eviction, None, &parsed.duplicates, options.field_validation);
    conformed.map_err(|fault| expected.malformed(&fault))?;
    crate::audit::note_object(eviction);
    place(call, eviction)?;
    if eviction.name() != call.target.name {
        return Err(Status::bad_request("name in URL does not match name in Eviction object"));
    }
    Ok(parsed.value)
}

/// The budget and the pod change in one commit, so that neither a race nor a crash spends a budget twice or in vain.
async fn attempt(call: &Call<'_>, options: &DeleteOptions) -> Result<(), Failure> {
    let (pods, stored) = (&call.served.collection, call.stored()?);
    let budgets = &call.server.registry.builtin("poddisruptionbudgets.policy").collection;
    let (snapshot, nearby) = (budgets.snapshot(), Filter::in_namespace(call.target.namespace));
    let mut pod = stored.to_value();
    let candidates = || snapshot.select(&nearby, None);
    let payer = keelson_kinds::evict_pod(&mut pod, &mut candidates().map(|budget| budget.to_value()), &time::now())?;
    options.preconditions.check("Pod", &stored)?;
    if options.dry_run {
        return Ok(());
    }
    let verdict =
        decide(&call.served.resource, &mut pod, options.policy, options.grace_period_seconds, Timestamp::now());
    let mut ops = match verdict {
        Verdict::Keep => vec![pods.update(&pod, stored.revision())],
        Verdict::MarkAndRemove | Verdict::Remove => pods.delete_as(&pod, stored.revision()).into(),
    };
    if let Some(payer) = payer {
        let before = candidates().find(|budget| budget.name() == payer.name());
        ops.extend(before.map(|before| budgets.update(&payer, before.revision())));
    }
    commit(call, ops, None).await.map(drop)
}
