//! Finds the resource behind a reference to an object of any kind.

use keelson_client::{Client, Resource, Result};
use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::writes::unless_gone;

/// The resource of a kind, or why there is none.
pub type Found = Result<Resource, String>;

/// As [`resource`], if that has a `scale` subresource.
pub async fn scalable(client: &Client, api_version: &str, kind: &str) -> Result<Found> {
    Ok(find(client, api_version, kind).await?.and_then(|(resource, has_scale)| {
        let name = qualified(&resource);
        has_scale.then_some(resource).ok_or_else(|| format!("{name} does not implement the scale subresource"))
    }))
}

/// The resource in `api_version`, or else in the most preferred version that has the kind.
pub async fn resource(client: &Client, api_version: &str, kind: &str) -> Result<Found> {
    Ok(find(client, api_version, kind).await?.map(|(resource, _)| resource))
}

/// The plural with its group, such as `deployments.apps`.
pub fn qualified(resource: &Resource) -> String {
    match resource.group() {
        "" => resource.plural.to_string(),
        group => format!("{}.{group}", resource.plural),
    }
}

/// The `GROUP/VERSION` that the server prefers; empty if it does not serve the group.
pub async fn preferred_version(client: &Client, group: &str) -> Result<String> {
    Ok(document(client, &format!("/apis/{group}")).await?.str_at("preferredVersion.groupVersion").to_owned())
}

async fn find(client: &Client, api_version: &str, kind: &str) -> Result<Result<(Resource, bool), String>> {
    let group = Resource::group_of(api_version);
    let mut list =
        document(client, &if group.is_empty() { "/api/v1".into() } else { format!("/apis/{api_version}") }).await?;
    let is_wanted = |entry: &&Value| entry.str_at("kind") == kind && !entry.str_at("name").contains('/');
    if !group.is_empty() && !list.items_at("resources").iter().any(|entry| is_wanted(&entry)) {
        let mut served = client.discover().await?.resources.into_iter().map(|served| served.resource);
        if let Some(other) = served.find(|resource| resource.kind == kind && resource.group() == group) {
            list = document(client, &format!("/apis/{}", other.api_version)).await?;
        }
    }
    let entries = list.items_at("resources");
    let Some(entry) = entries.iter().find(is_wanted) else {
        return Ok(Err(format!("no matches for kind {kind:?} in version {api_version:?}")));
    };
    let plural = entry.str_at("name");
    let resource = Resource {
        api_version: list.str_at("groupVersion").to_owned().into(),
        plural: plural.to_owned().into(),
        kind: kind.to_owned().into(),
        namespaced: entry.bool_at("namespaced"),
    };
    Ok(Ok((resource, entries.iter().any(|it| it.str_at("name").split_once('/') == Some((plural, "scale"))))))
}

async fn document(client: &Client, path: &str) -> Result<Value> {
    Ok(unless_gone(client.get(path).await)?.map(|reply| reply.json()).transpose()?.unwrap_or_default())
}
