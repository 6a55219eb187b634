//! Fills each ClusterRole that has an `aggregationRule` with the rules of the roles that it selects.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use keelson_client::{Client, Patch, Resource, Result};
use keelson_primitives::Selector;
use keelson_reconcile::{Cache, Controller, Key, Meta, MetaCache, Pass, View, WorkQueue, drive};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::Context;

/// Also the field manager.
const ACCOUNT: &str = "clusterrole-aggregation-controller";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClusterRole {
    metadata: Meta,
    aggregation_rule: Option<AggregationRule>,
    /// Left as text, since most roles are part of no other.
    rules: Option<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AggregationRule {
    cluster_role_selectors: Vec<Selector>,
}

impl View for ClusterRole {
    const RESOURCE: Resource = Resource::cluster("rbac.authorization.k8s.io/v1", "clusterroles", "ClusterRole");

    fn meta(&self) -> &Meta {
        &self.metadata
    }
}

impl ClusterRole {
    fn rules(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_str(self.rules.as_ref().map_or("[]", |rules| rules.get()))?)
    }

    fn selectors(&self) -> impl Iterator<Item = &Selector> {
        self.aggregation_rule.iter().flat_map(|rule| &rule.cluster_role_selectors)
    }
}

/// The rules that `whole` should have: by selector, then by the name of their role, and none twice.
fn plan(whole: &ClusterRole, mut roles: Vec<Arc<ClusterRole>>) -> Result<Vec<Value>> {
    roles.retain(|role| role.metadata.name != whole.metadata.name);
    roles.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
    let mut rules = Vec::new();
    for selector in whole.selectors() {
        for part in roles.iter().filter(|role| selector.matches(&role.metadata.labels)) {
            for rule in part.rules()? {
                if !rules.contains(&rule) {
                    rules.push(rule);
                }
            }
        }
    }
    Ok(rules)
}

pub fn start(context: &Context) -> BoxFuture<'static, ()> {
    let (roles, queue) = (context.caches.get::<ClusterRole>(), WorkQueue::default());
    let wholes = roles.index("aggregated", |role, emit| role.aggregation_rule.iter().for_each(|_| emit(&[])));
    let affected = queue.clone();
    roles.subscribe(move |old, new| {
        for whole in wholes.get(&[]) {
            let bears_on_it = |role: &Arc<ClusterRole>| {
                role.metadata.name == whole.metadata.name
                    || whole.selectors().any(|selector| selector.matches(&role.metadata.labels))
            };
            if old.into_iter().chain(new).any(bears_on_it) {
                affected.add(whole.metadata.key());
            }
        }
    });
    Box::pin(drive(Aggregator { client: context.client(ACCOUNT), roles }, queue, context.stop.clone()))
}

struct Aggregator {
    client: Client,
    roles: Cache<ClusterRole>,
}

impl Controller for Aggregator {
    type Key = Key;
    const NAME: &'static str = "the ClusterRole aggregation controller";
    const QUEUE: &'static str = "ClusterRoleAggregator";

    fn caches(&self) -> Vec<&MetaCache> {
        vec![&self.roles]
    }

    async fn reconcile(&self, key: &Key, pass: &mut Pass) -> Result<()> {
        let whole = self.roles.get("", &key.name).filter(|role| role.aggregation_rule.is_some());
        let Some(whole) = whole else { return Ok(()) };
        let rules = plan(&whole, self.roles.all())?;
        if rules == whole.rules()? {
            return Ok(());
        }
        let (resource, meta) = (ClusterRole::RESOURCE, &whole.metadata);
        // The preconditions spare a role that has just been deleted, or has stopped aggregating.
        let metadata =
            json!({"name": meta.name, "uid": meta.uid, "resourceVersion": meta.resource_version.to_string()});
        let role =
            json!({"apiVersion": resource.api_version, "kind": resource.kind, "metadata": metadata, "rules": rules});
        let apply = Patch::Apply { manager: ACCOUNT, force: true };
        pass.wrote(&self.roles, &self.client.api(&resource, "").patch(&key.name, apply, &role).await?).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(name: &str, part_of: &str, verbs: &[&str]) -> Arc<ClusterRole> {
        let rules: Vec<_> = verbs.iter().map(|verb| json!({"verbs": [verb]})).collect();
        let selectors = ["first", "second"].map(|value| json!({"matchLabels": {"part-of": value}}));
        let role = json!({"metadata": {"name": name, "labels": {"part-of": part_of}}, "rules": rules,
            "aggregationRule": {"clusterRoleSelectors": selectors}});
        Arc::new(serde_json::from_str(&role.to_string()).unwrap())
    }

    #[test]
    fn rules_come_once_each_by_selector_and_name_and_never_from_the_role_itself() {
        let whole = role("whole", "first", &["stale"]);
        let roles = vec![
            role("a", "second", &["watch", "get"]),
            role("c", "first", &["list"]),
            role("b", "first", &["get"]),
            role("d", "other", &["delete"]),
            whole.clone(),
        ];
        assert_eq!(plan(&whole, roles).unwrap(), ["get", "list", "watch"].map(|verb| json!({"verbs": [verb]})));
    }
}
