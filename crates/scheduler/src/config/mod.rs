//! Reads a `KubeSchedulerConfiguration`. Whatever it asks for and would not get is an error that names it.

mod arguments;
mod plugins;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use keelson_primitives::FeatureGates;
use keelson_primitives::JsonExt;
use keelson_reconcile::Backoff;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::profile::Profile;

const API_VERSION: &str = "kubescheduler.config.k8s.io/v1";
const KIND: &str = "KubeSchedulerConfiguration";

/// How the scheduler works. The default has upstream's default profile.
#[derive(Clone)]
pub struct Config {
    pub(crate) profiles: Vec<Arc<Profile>>,
    /// The delays before a pod is tried again after a failed write.
    pub(crate) retry: Backoff,
    pub(crate) feature_gates: FeatureGates,
    elects_leader: bool,
}

/// A field of a configuration that is wrong, or that this scheduler would not act on.
#[derive(Debug, thiserror::Error)]
#[error("{path}: {problem}")]
pub struct ConfigError {
    path: String,
    problem: String,
}

type Result<T> = std::result::Result<T, ConfigError>;

impl Default for Config {
    fn default() -> Self {
        let retry = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(10) };
        Self { profiles: vec![Arc::default()], retry, elects_leader: true, feature_gates: FeatureGates::default() }
    }
}

impl Config {
    /// The same with the cluster's feature gates, which switch on pod groups.
    #[must_use]
    pub fn with_feature_gates(self, feature_gates: FeatureGates) -> Self {
        Self { feature_gates, ..self }
    }

    /// Whether it waits to hold the `kube-scheduler` Lease when the API server is not in its own process.
    pub fn elects_leader(&self) -> bool {
        self.elects_leader
    }

    /// Reads a `KubeSchedulerConfiguration`.
    pub fn from_json(document: &Value) -> Result<Self> {
        let root = Field { value: document, path: String::new() };
        root.get("apiVersion")
            .require(document.str_at("apiVersion") == API_VERSION, &format!("must be {API_VERSION}"))?;
        root.get("kind").require(document.str_at("kind") == KIND, &format!("must be {KIND}"))?;
        root.only(&[
            "apiVersion",
            "kind",
            "profiles",
            "percentageOfNodesToScore",
            "podInitialBackoffSeconds",
            "podMaxBackoffSeconds",
            "extenders",
            "leaderElection",
        ])?;
        root.get("extenders").require(root.get("extenders").items()?.is_empty(), "extenders are not supported")?;
        scores_all_nodes(&root)?;

        let mut config = Self::default();
        root.get("leaderElection").only(&["leaderElect"])?;
        config.elects_leader = root.get("leaderElection").get("leaderElect").read()?.unwrap_or(true);
        let first = root.get("podInitialBackoffSeconds").number(1, i32::MAX.into())?.unwrap_or(1);
        let longest = root.get("podMaxBackoffSeconds").number(1, i32::MAX.into())?.unwrap_or(10);
        root.get("podMaxBackoffSeconds").require(longest >= first, "must not be less than podInitialBackoffSeconds")?;
        config.retry = Backoff { first: seconds(first), longest: seconds(longest) };

        let entries = root.get("profiles").items()?;
        if !entries.is_empty() {
            config.profiles.clear();
        }
        for entry in &entries {
            let profile = read_profile(entry, entries.len() == 1)?;
            let unique = config.profiles.iter().all(|other| other.name != profile.name);
            entry.get("schedulerName").require(unique, "another profile has this name")?;
            config.profiles.push(Arc::new(profile));
        }
        Ok(config)
    }
}

fn read_profile(entry: &Field, is_sole: bool) -> Result<Profile> {
    entry.only(&["schedulerName", "percentageOfNodesToScore", "plugins", "pluginConfig"])?;
    scores_all_nodes(entry)?;
    let (mut profile, name) = (Profile::default(), entry.get("schedulerName"));
    match name.read()? {
        Some(name) => profile.name = name,
        None => name.require(is_sole, "is required when there are several profiles")?,
    }
    name.require(!profile.name.is_empty(), "must not be empty")?;
    plugins::apply(&entry.get("plugins"), &mut profile)?;
    arguments::apply(&entry.get("pluginConfig"), &mut profile)?;
    Ok(profile)
}

fn scores_all_nodes(parent: &Field) -> Result<()> {
    let field = parent.get("percentageOfNodesToScore");
    field.require(matches!(field.number(0, 100)?, None | Some(0 | 100)), "must be 0 or 100: every node is scored")
}

fn seconds(count: i64) -> Duration {
    Duration::from_secs(count.unsigned_abs())
}

/// A part of the document, with the path that errors name. An absent one is `null`.
struct Field<'a> {
    value: &'a Value,
    path: String,
}

impl Field<'_> {
    fn get(&self, name: &str) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { value: &self.value[name], path: format!("{}{dot}{name}", self.path) }
    }

    fn error(&self, problem: impl ToString) -> ConfigError {
        ConfigError { path: self.path.clone(), problem: problem.to_string() }
    }

    fn require(&self, holds: bool, problem: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.error(problem)) }
    }

    /// Requires an object with no other fields than these.
    fn only(&self, known: &[&str]) -> Result<()> {
        self.require(self.value.is_object() || self.value.is_null(), "must be an object")?;
        let mut names = self.value.as_object().into_iter().flatten().map(|(name, _)| name.as_str());
        match names.find(|name| !known.contains(name)) {
            Some(name) => {
                Err(self.get(name).error(format!("is not supported; the known fields are {}", known.join(", "))))
            }
            None => Ok(()),
        }
    }

    fn items(&self) -> Result<Vec<Self>> {
        self.require(self.value.is_array() || self.value.is_null(), "must be a list")?;
        let items = self.value.as_array().into_iter().flatten().enumerate();
        Ok(items.map(|(i, value)| Self { value, path: format!("{}[{i}]", self.path) }).collect())
    }

    fn read<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        serde::Deserialize::deserialize(self.value).map_err(|error| self.error(error))
    }

    fn required<T: DeserializeOwned>(&self) -> Result<T> {
        self.read()?.ok_or_else(|| self.error("is required"))
    }

    fn number(&self, least: i64, most: i64) -> Result<Option<i64>> {
        let number = self.read()?;
        let in_range = number.is_none_or(|number| (least..=most).contains(&number));
        self.require(in_range, &format!("must be from {least} to {most}")).map(|()| number)
    }
}
