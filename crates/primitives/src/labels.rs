//! A compact map of labels, and the trait that selectors read labels through.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

/// Anything that maps keys to string values.
pub trait LabelSource {
    /// The value under `key`.
    fn lookup(&self, key: &str) -> Option<&str>;
}

/// An immutable sorted map of strings in one shared allocation. It serves annotations and node selectors too.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Labels(Arc<[(CompactString, CompactString)]>);

impl Labels {
    /// The string entries of a JSON object; empty for anything else.
    pub fn from_json(map: &Value) -> Self {
        map.as_object().into_iter().flatten().filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))).collect()
    }

    /// The map as a JSON object.
    pub fn to_json(&self) -> Value {
        self.iter().collect()
    }

    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        let index = self.0.binary_search_by(|(other, _)| other.as_str().cmp(key)).ok()?;
        Some(&self.0[index].1)
    }

    /// Whether there is an entry for `key`.
    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// The entries in key order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&str, &str)> + Clone {
        self.0.iter().map(|(key, value)| (key.as_str(), value.as_str()))
    }

    /// The number of entries.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no entries.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `other` has every one of these entries: how a Service's selector or a `nodeSelector` matches.
    pub fn is_subset_of(&self, other: &(impl LabelSource + ?Sized)) -> bool {
        self.iter().all(|(key, value)| other.lookup(key) == Some(value))
    }

    fn from_entries(mut entries: Vec<(CompactString, CompactString)>) -> Self {
        if entries.is_empty() {
            return Self::default();
        }
        // Reversed first, so that the last of several equal keys is the one kept.
        entries.reverse();
        entries.sort_by(|a, b| a.0.cmp(&b.0));
        entries.dedup_by(|a, b| a.0 == b.0);
        Self(entries.into())
    }
}

impl<K: Into<CompactString>, V: Into<CompactString>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(entries: I) -> Self {
        Self::from_entries(entries.into_iter().map(|(key, value)| (key.into(), value.into())).collect())
    }
}

/// `a=b,c=d`.
impl Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.iter().enumerate().try_for_each(|(i, (k, v))| write!(f, "{}{k}={v}", if i > 0 { "," } else { "" }))
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

impl Serialize for Labels {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Labels {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let map = Option::<BTreeMap<CompactString, CompactString>>::deserialize(deserializer)?;
        Ok(map.map_or_else(Self::default, |map| Self(map.into_iter().collect())))
    }
}

impl LabelSource for Labels {
    fn lookup(&self, key: &str) -> Option<&str> {
        self.get(key)
    }
}

/// A JSON object of labels, such as the value of `metadata.labels`.
impl LabelSource for Value {
    fn lookup(&self, key: &str) -> Option<&str> {
        self.get(key)?.as_str()
    }
}

impl LabelSource for BTreeMap<String, String> {
    fn lookup(&self, key: &str) -> Option<&str> {
        self.get(key).map(String::as_str)
    }
}
