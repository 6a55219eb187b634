//! Asks a server which resources it serves.

use std::collections::HashSet;
use std::time::Duration;

use futures_util::future::join_all;
use http::Method;
use serde::Deserialize;

use crate::client::Call;
use crate::resource::root_path;
use crate::{Client, Error, Resource, Result};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList,application/json";
/// A group that hangs must not hide the others for longer than this.
const GROUP_PATIENCE: Duration = Duration::from_secs(5);

/// What each group version answered, the preferred versions of a group first.
type Answers = Vec<(String, Result<Vec<ServedResource>>)>;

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

/// `/api` or `/apis`, in the aggregated form (`items`) or the plain one.
#[derive(Deserialize)]
struct Root {
    items: Option<Vec<AggregatedGroup>>,
    groups: Option<Vec<Group>>,
    versions: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedGroup {
    metadata: GroupName,
    versions: Option<Vec<AggregatedVersion>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupName {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AggregatedVersion {
    version: String,
    freshness: String,
    resources: Option<Vec<AggregatedEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AggregatedEntry {
    resource: String,
    response_kind: Option<ResponseKind>,
    scope: String,
    verbs: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

impl AggregatedVersion {
    fn answer(self, group: &str) -> (String, Result<Vec<ServedResource>>) {
        let api_version = if group.is_empty() { self.version } else { format!("{group}/{}", self.version) };
        if self.freshness == "Stale" {
            let error = Error::Request(format!("stale GroupVersion discovery: {api_version}"));
            return (api_version, Err(error));
        }
        let served = self.resources.into_iter().flatten().filter_map(|entry| {
            // An entry without a kind only holds subresources.
            let kind = entry.response_kind.filter(|it| !it.kind.is_empty())?.kind;
            let resource = Resource {
                api_version: api_version.clone().into(),
                plural: entry.resource.into(),
                kind: kind.into(),
                namespaced: entry.scope == "Namespaced",
            };
            Some(ServedResource { resource, verbs: entry.verbs.unwrap_or_default() })
        });
        let served = served.collect();
        (api_version, Ok(served))
    }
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
    /// Lists the resources of every group. With aggregated discovery that takes two requests.
    pub async fn discover(&self) -> Result<Discovery> {
        let (core, groups) = futures_util::future::try_join(self.below("/api"), self.below("/apis")).await?;
        let mut discovery = Discovery::default();
        let mut seen = HashSet::new();
        for (api_version, answer) in core.into_iter().chain(groups) {
            match answer {
                Ok(served) => discovery.resources.extend(served.into_iter().filter(|served| {
                    seen.insert((served.resource.group().to_owned(), served.resource.plural.clone()))
                })),
                Err(error) => discovery.failures.push((api_version, error)),
            }
        }
        Ok(discovery)
    }

    async fn below(&self, root: &str) -> Result<Answers> {
        let call = Call { method: Method::GET, uri: root.to_owned(), accept: AGGREGATED, body: None };
        let root: Root = self.call(call).await?.json()?;
        let mut answers = Answers::new();
        for AggregatedGroup { metadata, versions } in root.items.into_iter().flatten() {
            answers.extend(versions.into_iter().flatten().map(|version| version.answer(&metadata.name)));
        }
        let mut unread = root.versions.unwrap_or_default();
        for mut group in root.groups.unwrap_or_default() {
            group.versions.sort_by_key(|version| Some(version) != group.preferred_version.as_ref());
            unread.extend(group.versions.into_iter().map(|version| version.group_version));
        }
        let read = |api_version: String| async move {
            let answer = tokio::time::timeout(GROUP_PATIENCE, self.resources(&api_version)).await;
            (api_version, answer.unwrap_or_else(|late| Err(Error::Transport(late.into()))))
        };
        answers.extend(join_all(unread.into_iter().map(read)).await);
        Ok(answers)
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
