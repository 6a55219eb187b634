//! Type-checks each new generation of a ValidatingAdmissionPolicy, and reports in its status. Enforcement does not
//! depend on it.

mod check;
mod schemas;

use futures_util::future::BoxFuture;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_expressions::Declaration;
use keelson_kinds::validation::environments::{Compiler, Purpose};
use keelson_primitives::JsonExt;
use keelson_reconcile::{Cache, Controller, Key, Meta, MetaCache, Pass, View, WorkQueue, drive};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::check::Kind;
use crate::Context;
use crate::writes::unless_gone;

const ACCOUNT: &str = "validatingadmissionpolicy-status-controller";
const MANAGER: &str = "validatingadmissionpolicy-status";
const MAX_KINDS: usize = 10;

#[derive(Deserialize)]
struct Policy {
    metadata: Meta,
    spec: Box<RawValue>,
    #[serde(default)]
    status: PolicyStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PolicyStatus {
    observed_generation: i64,
}

impl View for Policy {
    const RESOURCE: Resource = Resource::cluster(
        "admissionregistration.k8s.io/v1",
        "validatingadmissionpolicies",
        "ValidatingAdmissionPolicy",
    );

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (policies, queue) = (context.caches.get::<Policy>(), WorkQueue::default());
    let changed = queue.clone();
    policies.subscribe(move |_, new| new.into_iter().for_each(|policy| changed.add(policy.metadata.key())));
    Box::pin(drive(Checker { client: context.client(ACCOUNT), policies }, queue, context.stop.clone()))
}

struct Checker {
    client: Client,
    policies: Cache<Policy>,
}

impl Controller for Checker {
    type Key = Key;
    const NAME: &'static str = "the ValidatingAdmissionPolicy status controller";
    const QUEUE: &'static str = MANAGER;

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.policies]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let Some(policy) = self.policies.get("", &key.name) else { return Ok(()) };
        let Meta { name, generation, uid, .. } = &policy.metadata;
        if *generation <= policy.status.observed_generation {
            return Ok(());
        }
        let warnings = self.check(&serde_json::from_str(policy.spec.get())?).await?;
        let status = json!({
            "apiVersion": Policy::RESOURCE.api_version, "kind": Policy::RESOURCE.kind,
            "metadata": {"name": name, "uid": uid},
            "status": {"observedGeneration": generation, "typeChecking": {"expressionWarnings": warnings}},
        });
        let api = self.client.api(&Policy::RESOURCE, "").subresource("status");
        let reply = unless_gone(api.patch(name, Patch::Apply { manager: MANAGER, force: true }, &status).await)?;
        reply.map_or(Ok(()), |reply| pass.wrote(&self.policies, &reply).map(drop))
    }
}

impl Checker {
    async fn check(&self, spec: &Value) -> Result<Vec<Value>> {
        let mut kinds = Vec::new();
        for (group, version, plural) in check::named_resources(spec) {
            let api_version = if group.is_empty() { version.to_owned() } else { format!("{group}/{version}") };
            if kinds.len() < MAX_KINDS
                && let Some(kind) = schemas::kind_of(&self.client, &api_version, plural).await?
                && let Some(declaration) = schemas::declaration(&self.client, &api_version, &kind).await?
            {
                kinds.push(Kind { api_version, kind, declaration });
            }
        }
        let mut base = Compiler::new(false).environment(Purpose::Validation);
        if let Some(kind) = spec.opt_at("paramKind") {
            let known = schemas::declaration(&self.client, kind.str_at("apiVersion"), kind.str_at("kind")).await?;
            base = base.variable("params", known.unwrap_or_else(Declaration::dynamic));
        }
        Ok(check::warnings(spec, &base, &kinds))
    }
}
