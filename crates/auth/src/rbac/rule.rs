//! One rule of a role, and what it matches.

use serde::{Deserialize, Deserializer, Serialize};

use crate::Access;

/// A `PolicyRule`.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Rule {
    #[serde(deserialize_with = "null_as_empty")]
    pub(super) verbs: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) api_groups: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) resources: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(super) resource_names: Vec<String>,
    #[serde(rename = "nonResourceURLs", skip_serializing_if = "Vec::is_empty")]
    pub(super) paths: Vec<String>,
}

impl Rule {
    /// The rules that together allow anything.
    pub fn everything() -> [Self; 2] {
        let any = || vec!["*".to_owned()];
        [
            Self { verbs: any(), api_groups: any(), resources: any(), ..Self::default() },
            Self { verbs: any(), paths: any(), ..Self::default() },
        ]
    }

    /// Whether it is about URL paths rather than resources.
    pub fn is_for_paths(&self) -> bool {
        !self.paths.is_empty()
    }

    pub(super) fn allows(&self, access: &Access<'_>) -> bool {
        self.has_verb(access.verb)
            && match access.resource {
                "" => self.has_path(access.path),
                resource => {
                    self.has_group(access.group)
                        && self.has_resource(resource, access.subresource)
                        && self.has_name(access.name)
                }
            }
    }

    pub(super) fn has_verb(&self, verb: &str) -> bool {
        self.verbs.iter().any(|listed| listed == "*" || listed == verb)
    }

    pub(super) fn has_group(&self, group: &str) -> bool {
        self.api_groups.iter().any(|listed| listed == "*" || listed == group)
    }

    pub(super) fn has_resource(&self, resource: &str, subresource: &str) -> bool {
        self.resources.iter().any(|listed| match listed.split_once('/') {
            _ if listed == "*" => true,
            _ if subresource.is_empty() => listed == resource,
            Some((parent, child)) => child == subresource && (parent == "*" || parent == resource),
            None => false,
        })
    }

    pub(super) fn has_name(&self, name: &str) -> bool {
        self.resource_names.is_empty() || self.resource_names.iter().any(|listed| listed == name)
    }

    pub(super) fn has_path(&self, path: &str) -> bool {
        let covers = |listed: &String| listed.ends_with('*') && path.starts_with(listed.trim_end_matches('*'));
        self.paths.iter().any(|listed| listed == path || covers(listed))
    }
}

pub(super) fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}
