//! What a node learns from another process's API server before it sets up its network.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::{IpNet, Ipv4Net};
use keelson_client::{Client, Resource};
use keelson_primitives::JsonExt;
use serde_json::{Value, json};

use crate::data_dir::DataDir;

const SELF_REVIEWS: Resource = Resource {
    api_version: Cow::Borrowed("authentication.k8s.io/v1"),
    plural: Cow::Borrowed("selfsubjectreviews"),
    kind: Cow::Borrowed("SelfSubjectReview"),
    namespaced: false,
};
const NODE_PREFIX_LENGTH: u8 = 24;
const ALLOCATION_CHECKS: usize = 100;
const ALLOCATION_PAUSE: Duration = Duration::from_millis(50);

/// The node that the client's credentials belong to, if they are a node's.
pub async fn certified_name(client: &Client) -> Result<Option<String>> {
    let question = json!({"apiVersion": SELF_REVIEWS.api_version, "kind": SELF_REVIEWS.kind});
    let answer = client.api(&SELF_REVIEWS, "").create(&question).await.context("cannot ask who this node is")?;
    Ok(answer.json::<Value>()?.str_at("status.userInfo.username").strip_prefix("system:node:").map(str::to_owned))
}

/// The cluster's IPv4 range of Services, if the client may read it.
pub async fn service_range(client: &Client) -> Result<Option<Ipv4Net>> {
    // The service proxy's role may list these, but not get one.
    let found =
        read(client, "/apis/networking.k8s.io/v1/servicecidrs?fieldSelector=metadata.name%3Dkubernetes").await?;
    Ok(found.items_at("items").iter().find_map(|range| first_ipv4(range.items_at("spec.cidrs"))))
}

/// The range that the Node `name` has been given, or else the first of `cluster_range` that no other has.
pub async fn pod_range(client: &Client, name: &str, cluster_range: Ipv4Net) -> Result<Ipv4Net> {
    if let Some(given) = given_range(client, name).await? {
        return Ok(given);
    }
    let others = read(client, "/api/v1/nodes").await?;
    // A node's own credentials do not show which ranges are taken, so the control plane must choose.
    if others.is_null() {
        if let Some(given) = ask_for_range(client, name).await? {
            return Ok(given);
        }
        tracing::warn!("no controller gave this node a pod range; see that no other node has its --pod-range");
    }
    let taken: Vec<_> = others.items_at("items").iter().filter_map(range_of).collect();
    first_free(cluster_range, &taken)
        .with_context(|| format!("other nodes have all of --pod-range {cluster_range}; give a wider one"))
}

async fn given_range(client: &Client, name: &str) -> Result<Option<Ipv4Net>> {
    Ok(range_of(&read(client, &format!("/api/v1/nodes/{name}")).await?))
}

/// Registers the Node without a range, and waits for one. A cluster need not have a controller that hands them out.
async fn ask_for_range(client: &Client, name: &str) -> Result<Option<Ipv4Net>> {
    let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
    match client.api(&Resource::NODES, "").create(&node).await {
        Err(error) if !error.is_already_exists() => return Err(error).context("cannot register this node"),
        _ => {}
    }
    for _ in 0..ALLOCATION_CHECKS {
        tokio::time::sleep(ALLOCATION_PAUSE).await;
        if let Some(given) = given_range(client, name).await? {
            return Ok(Some(given));
        }
    }
    Ok(None)
}

fn range_of(node: &Value) -> Option<Ipv4Net> {
    first_ipv4(node.items_at("spec.podCIDRs"))
}

/// Keeps the ranges for a start at which the API server does not answer.
pub fn record_ranges(data_dir: &DataDir, pods: Ipv4Net, services: Ipv4Net) -> Result<()> {
    Ok(keelson_pki::write_private(&data_dir.joined(), format!("{pods} {services}\n").as_bytes())?)
}

/// The ranges of pods and of Services at the last start.
pub fn recorded_ranges(data_dir: &DataDir) -> Option<(Ipv4Net, Ipv4Net)> {
    let text = std::fs::read_to_string(data_dir.joined()).ok()?;
    let (pods, services) = text.trim().split_once(' ')?;
    pods.parse().ok().zip(services.parse().ok())
}

fn first_free(cluster_range: Ipv4Net, taken: &[Ipv4Net]) -> Option<Ipv4Net> {
    let mut candidates = cluster_range.subnets(cluster_range.prefix_len().max(NODE_PREFIX_LENGTH)).ok()?;
    candidates.find(|range| !taken.iter().any(|other| other.contains(range) || range.contains(other)))
}

fn first_ipv4(ranges: &[Value]) -> Option<Ipv4Net> {
    ranges.iter().find_map(|range| match range.as_str()?.parse() {
        Ok(IpNet::V4(range)) => Some(range),
        _ => None,
    })
}

/// Null for what is absent or forbidden: a node's own credentials reach little but its Node.
async fn read(client: &Client, path: &str) -> Result<Value> {
    match client.get(path).await {
        Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(Value::Null),
        reply => Ok(reply.with_context(|| format!("cannot read {path}"))?.json()?),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_node_takes_the_first_free_range() {
        let cases: [(_, &[_], _); 5] = [
            ("10.244.0.0/16", &[], Some("10.244.0.0/24")),
            ("10.244.0.0/16", &["10.244.0.0/24", "10.244.2.0/24"], Some("10.244.1.0/24")),
            ("10.244.0.0/16", &["10.244.0.0/23", "10.244.2.128/25"], Some("10.244.3.0/24")),
            ("10.244.0.0/26", &["10.9.0.0/24"], Some("10.244.0.0/26")),
            ("10.244.0.0/24", &["10.244.0.0/24"], None),
        ];
        let range = |text: &str| text.parse::<Ipv4Net>().unwrap();
        for (cluster, taken, expected) in cases {
            let taken: Vec<_> = taken.iter().copied().map(range).collect();
            assert_eq!(first_free(range(cluster), &taken), expected.map(range), "{cluster} without {taken:?}");
        }
    }
}
