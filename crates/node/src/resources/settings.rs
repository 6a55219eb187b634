//! What the operator decides about sharing the machine.

use std::str::FromStr;

use keelson_primitives::Quantity;

/// How much of the machine pods may use.
#[derive(Debug, Clone)]
pub struct ResourceSettings {
    /// Set aside for Keelson and the runtime.
    pub kube_reserved: Reserved,
    /// Set aside for the rest of the system.
    pub system_reserved: Reserved,
    /// The most processes and threads in one pod.
    pub pod_max_pids: Option<u64>,
    /// Whether requested memory is protected from reclaim. Needs the `MemoryQoS` gate.
    pub memory_reservation: MemoryReservation,
    /// With `MemoryQoS`, how far from its request to its limit a container is throttled.
    pub memory_throttling_factor: f64,
}

impl Default for ResourceSettings {
    fn default() -> Self {
        Self {
            kube_reserved: Reserved::default(),
            system_reserved: Reserved::default(),
            pod_max_pids: None,
            memory_reservation: MemoryReservation::None,
            memory_throttling_factor: 0.9,
        }
    }
}

impl ResourceSettings {
    pub(crate) fn check(&self, memory_qos: bool) -> Result<(), String> {
        let factor = self.memory_throttling_factor;
        if !(factor > 0.0 && factor <= 1.0) {
            return Err(format!("the memory throttling factor must be above 0 and at most 1, not {factor}"));
        }
        if self.memory_reservation == MemoryReservation::Tiered && !memory_qos {
            return Err("the memory reservation policy TieredReservation needs the MemoryQoS feature gate".to_owned());
        }
        Ok(())
    }

    /// Both reservations together.
    pub(crate) fn reserved(&self) -> Reserved {
        let mut total = self.kube_reserved.clone();
        total.amounts.add(&self.system_reserved.amounts);
        total.pids = total.pids.saturating_add(self.system_reserved.pids);
        total
    }
}

/// What pods may not use, written as `cpu=100m,memory=1Gi,ephemeral-storage=1Gi,pid=100`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Reserved {
    pub(crate) amounts: keelson_rules::Resources,
    pub(crate) pids: i64,
}

impl FromStr for Reserved {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut reserved = Self::default();
        for (name, written) in pairs(text, '=')? {
            let Some(amount) = Quantity::parse(written).ok().filter(|amount| !amount.is_negative()) else {
                return Err(format!("{written:?} is not an amount of {name}"));
            };
            match name {
                "cpu" => reserved.amounts.milli_cpu = amount.milli_value(),
                "memory" | "ephemeral-storage" => reserved.amounts.set(name, amount.value()),
                "pid" => reserved.pids = amount.value(),
                _ => return Err(format!("cannot reserve {name:?}; choose cpu, memory, ephemeral-storage or pid")),
            }
        }
        Ok(reserved)
    }
}

/// Whether the kernel is told to leave pods the memory that they requested.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum MemoryReservation {
    /// It is not.
    #[default]
    None,
    /// Always for Guaranteed pods, and for Burstable ones while anything else can be reclaimed.
    Tiered,
}

impl FromStr for MemoryReservation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "None" => Ok(Self::None),
            "TieredReservation" => Ok(Self::Tiered),
            _ => Err(format!("{text:?} is not a memory reservation policy; choose None or TieredReservation")),
        }
    }
}

/// Splits a list such as `a=1,b=2`.
pub fn pairs(text: &str, separator: char) -> Result<Vec<(&str, &str)>, String> {
    let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
    let pairs = items.map(|item| match item.split_once(separator) {
        Some((name, value)) => Ok((name.trim(), value.trim())),
        None => Err(format!("cannot read {item:?}; write NAME{separator}VALUE")),
    });
    pairs.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_are_read_as_the_kubelet_writes_them() {
        let reserved: Reserved = "cpu=100m, memory=1Ki,pid=7".parse().unwrap();
        assert_eq!((reserved.amounts.milli_cpu, reserved.amounts.memory, reserved.pids), (100, 1024, 7));
        for text in ["cpu", "cpu=-1", "memory=lots", "pods=1"] {
            assert!(text.parse::<Reserved>().is_err(), "{text}");
        }
    }
}
