//! Amounts of compute resources as integers, the form in which they are added and compared.

use std::fmt;

use compact_str::CompactString;
use keelson_primitives::Quantity;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};

/// A resource list. CPU is in thousandths and all else in whole units, rounded up. Absent means zero.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    /// Thousandths of a core.
    pub milli_cpu: i64,
    /// Bytes.
    pub memory: i64,
    /// Bytes.
    pub ephemeral_storage: i64,
    /// Pod slots, which only nodes list.
    pub pods: i64,
    /// Huge pages and extended resources: sorted by name, none of them zero.
    other: Vec<(CompactString, i64)>,
}

impl Resources {
    /// The amount of a resource, by its API name.
    pub fn get(&self, name: &str) -> i64 {
        match name {
            "cpu" => self.milli_cpu,
            "memory" => self.memory,
            "ephemeral-storage" => self.ephemeral_storage,
            "pods" => self.pods,
            _ => self.position(name).map_or(0, |i| self.other[i].1),
        }
    }

    /// Sets the amount of a resource, by its API name.
    pub fn set(&mut self, name: &str, amount: i64) {
        match name {
            "cpu" => self.milli_cpu = amount,
            "memory" => self.memory = amount,
            "ephemeral-storage" => self.ephemeral_storage = amount,
            "pods" => self.pods = amount,
            _ => match (self.position(name), amount) {
                (Ok(i), 0) => drop(self.other.remove(i)),
                (Ok(i), _) => self.other[i].1 = amount,
                (Err(_), 0) => {}
                (Err(i), _) => self.other.insert(i, (name.into(), amount)),
            },
        }
    }

    /// Every resource whose amount is not zero.
    pub fn iter(&self) -> impl Iterator<Item = (&str, i64)> {
        let common = [
            ("pods", self.pods),
            ("cpu", self.milli_cpu),
            ("memory", self.memory),
            ("ephemeral-storage", self.ephemeral_storage),
        ];
        common.into_iter().filter(|(_, amount)| *amount != 0).chain(self.other())
    }

    /// Huge pages and extended resources.
    pub fn other(&self) -> impl Iterator<Item = (&str, i64)> {
        self.other.iter().map(|(name, amount)| (name.as_str(), *amount))
    }

    /// Adds each amount of `more`.
    pub fn add(&mut self, more: &Self) {
        self.combine(more, i64::saturating_add);
    }

    /// Subtracts each amount of `less`.
    pub fn subtract(&mut self, less: &Self) {
        self.combine(less, i64::saturating_sub);
    }

    /// Raises each amount to at least that of `floor`.
    pub fn raise_to(&mut self, floor: &Self) {
        self.combine(floor, i64::max);
    }

    /// The resources in this request that exceed what is left of `allocatable` after `used`.
    pub fn shortfalls<'a>(&'a self, used: &'a Self, allocatable: &'a Self) -> impl Iterator<Item = &'a str> {
        self.iter()
            .filter(|(name, amount)| *amount > allocatable.get(name).saturating_sub(used.get(name)))
            .map(|(name, _)| name)
    }

    fn combine(&mut self, with: &Self, operation: fn(i64, i64) -> i64) {
        for (name, amount) in with.iter() {
            self.set(name, operation(self.get(name), amount));
        }
    }

    fn position(&self, name: &str) -> Result<usize, usize> {
        self.other.binary_search_by(|(other, _)| other.as_str().cmp(name))
    }
}

impl<'de> Deserialize<'de> for Resources {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct ListVisitor;

        impl<'de> Visitor<'de> for ListVisitor {
            type Value = Resources;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("a map of resource names to quantities")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Resources, A::Error> {
                let mut resources = Resources::default();
                while let Some((name, quantity)) = map.next_entry::<CompactString, Quantity>()? {
                    resources.set(&name, if name == "cpu" { quantity.milli_value() } else { quantity.value() });
                }
                Ok(resources)
            }
        }

        deserializer.deserialize_map(ListVisitor)
    }
}

/// The `resources` field of a container or a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Requirements {
    /// What is reserved.
    pub requests: Resources,
    /// What may be used at most.
    pub limits: Resources,
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn list(value: Value) -> Resources {
        serde_json::from_value(value).unwrap()
    }

    #[test]
    fn cpu_is_in_thousandths_and_the_rest_rounds_up() {
        let resources = list(json!({"cpu": "1.5", "memory": "1500m", "example.com/gpu": "2", "hugepages-2Mi": "0"}));
        assert_eq!(resources.iter().collect::<Vec<_>>(), [("cpu", 1500), ("memory", 2), ("example.com/gpu", 2)]);
    }

    #[test]
    fn subtraction_undoes_addition() {
        let (start, more) = (list(json!({"cpu": "1"})), list(json!({"cpu": "2", "b.io/x": "1", "a.io/x": "3"})));
        let mut sum = start.clone();
        sum.add(&more);
        assert_eq!(sum, list(json!({"cpu": "3", "a.io/x": "3", "b.io/x": "1"})));
        sum.subtract(&more);
        assert_eq!(sum, start);
    }

    #[test]
    fn only_requested_resources_fall_short() {
        let allocatable = list(json!({"cpu": "2", "memory": "1Gi"}));
        let used = list(json!({"cpu": "1500m", "memory": "2Gi"}));
        let short = |request| list(request).shortfalls(&used, &allocatable).collect::<Vec<_>>().join(" ");
        assert_eq!(short(json!({"cpu": "500m"})), "");
        assert_eq!(short(json!({"cpu": "501m", "a.io/x": "1"})), "cpu a.io/x");
    }
}
