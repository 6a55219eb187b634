//! Asks a server which resources it serves.

use std::collections::HashSet;

use futures_util::future::join_all;
use serde::Deserialize;

use crate::resource::root_path;
use crate::{Client, Error, Resource, Result};

/// A resource, and what may be done with it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServedResource {
    /// Where it is served.
    pub resource: Resource,
    /// Verbs such as `list` and `deletecollection`.
    pub verbs: Vec<String>,
}

impl ServedResource {
    /// Whether all of these verbs are served.
    pub fn allows(&self, verbs: &[&str]) -> bool {
        verbs.iter().all(|verb| self.verbs.iter().any(|served| served == verb))
    }
}

/// Everything that a server serves, subresources apart.
#[derive(Debug, Default)]
pub struct Discovery {
    /// Each resource once, at the most preferred version that has it.
    pub resources: Vec<ServedResource>,
    /// The group versions that did not answer, as an aggregated server that is down does not.
    pub failures: Vec<(String, Error)>,
}

#[derive(Deserialize)]
struct GroupList {
    groups: Option<Vec<Group>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    versions: Vec<GroupVersion>,
    preferred_version: Option<GroupVersion>,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct GroupVersion {
    group_version: String,
}

#[derive(Deserialize)]
struct ResourceList {
    resources: Option<Vec<Entry>>,
}

#[derive(Deserialize)]
struct Entry {
    name: String,
    kind: String,
    namespaced: bool,
    verbs: Option<Vec<String>>,
}

impl Client {
    /// Lists the resources of every group.
    pub async fn discover(&self) -> Result<Discovery> {
        let mut api_versions = vec!["v1".to_owned()];
        for mut group in self.get("/apis").await?.json::<GroupList>()?.groups.unwrap_or_default() {
            group.versions.sort_by_key(|version| Some(version) != group.preferred_version.as_ref());
            api_versions.extend(group.versions.into_iter().map(|version| version.group_version));
        }
        let answers = join_all(api_versions.iter().map(|api_version| self.resources(api_version))).await;
        let mut discovery = Discovery::default();
        let mut seen = HashSet::new();
        for (api_version, answer) in api_versions.into_iter().zip(answers) {
            match answer {
                Ok(served) => discovery.resources.extend(served.into_iter().filter(|served| {
                    seen.insert((served.resource.group().to_owned(), served.resource.plural.clone()))
                })),
                Err(error) => discovery.failures.push((api_version, error)),
            }
        }
        Ok(discovery)
    }

    /// Lists the resources of one group version, such as `apps/v1`.
    pub async fn resources(&self, api_version: &str) -> Result<Vec<ServedResource>> {
        let list: ResourceList = self.get(&root_path(api_version)).await?.json()?;
        let entries = list.resources.unwrap_or_default().into_iter().filter(|entry| !entry.name.contains('/'));
        let served = entries.map(|entry| ServedResource {
            resource: Resource {
                api_version: api_version.to_owned().into(),
                plural: entry.name.into(),
                kind: entry.kind.into(),
                namespaced: entry.namespaced,
            },
            verbs: entry.verbs.unwrap_or_default(),
        });
        Ok(served.collect())
    }
}
