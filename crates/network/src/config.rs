//! The address ranges of a cluster and of this node.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use ipnet::Ipv4Net;

use crate::Error;

pub(crate) const POD_RANGE_FLAG: &str = "--pod-range";
pub(crate) const SERVICE_RANGE_FLAG: &str = "--service-range";

const NODE_PREFIX_LENGTH: u8 = 24;

/// How a node's network is laid out.
#[derive(Clone, Debug)]
pub struct Config {
    /// The cluster's data directory, whose path also tells its links and rules from another cluster's.
    pub data_dir: PathBuf,
    /// The addresses of pods on all nodes.
    pub cluster_range: Ipv4Net,
    /// The part of `cluster_range` that belongs to this node.
    pub pod_range: Ipv4Net,
    /// The addresses of Services.
    pub service_range: Ipv4Net,
    /// Whether a runtime's CNI plugins link pods and route to them, which leaves only Services to Keelson.
    /// They may give out addresses from any range.
    pub uses_cni: bool,
}

impl Config {
    /// Pods in 10.244.0.0/16, of which this node has the first /24, and Services in 10.96.0.0/16.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            data_dir: data_dir.into(),
            cluster_range: Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16),
            pod_range: Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), NODE_PREFIX_LENGTH),
            service_range: Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 16),
            uses_cni: false,
        }
    }

    /// Sets the cluster's pod range, and gives this node its first /24.
    pub fn with_cluster_range(self, range: Ipv4Net) -> Self {
        let pod_range = Ipv4Net::new_assert(range.network(), range.prefix_len().max(NODE_PREFIX_LENGTH));
        Self { cluster_range: range, pod_range, ..self }
    }

    /// The node's own address among its pods: the first of its range.
    pub(crate) fn cluster_address(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.pod_range.network().to_bits() + 1)
    }

    /// Where this node's pods may have their addresses.
    pub(crate) fn local_pods(&self) -> Ipv4Net {
        if self.uses_cni { Ipv4Net::default() } else { self.pod_range }
    }

    /// The ranges that Keelson routes, each with the flag that sets it.
    pub(crate) fn ranges(&self) -> [(&'static str, Ipv4Net); 2] {
        [(POD_RANGE_FLAG, self.cluster_range), (SERVICE_RANGE_FLAG, self.service_range)]
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        let invalid = |flag, range, problem: String| Err(Error::InvalidRange { flag, range, problem });
        for (flag, range) in self.ranges().into_iter().chain([(POD_RANGE_FLAG, self.pod_range)]) {
            if range != range.trunc() {
                return invalid(flag, range, format!("has host bits set; the network is {}", range.trunc()));
            }
            if !(8..=30).contains(&range.prefix_len()) {
                return invalid(flag, range, "needs a prefix length from 8 to 30".into());
            }
            if matches!(range.addr().octets(), [0 | 127 | 224.., ..] | [169, 254, ..]) {
                return invalid(flag, range, "is reserved for special use; choose a private range".into());
            }
        }
        if !self.cluster_range.contains(&self.pod_range) {
            return invalid(POD_RANGE_FLAG, self.cluster_range, format!("must contain this node's {}", self.pod_range));
        }
        if overlap(self.cluster_range, self.service_range) {
            let problem = format!("overlaps {POD_RANGE_FLAG} {}; change one of them", self.cluster_range);
            return invalid(SERVICE_RANGE_FLAG, self.service_range, problem);
        }
        Ok(())
    }
}

pub(crate) fn overlap(a: Ipv4Net, b: Ipv4Net) -> bool {
    a.contains(&b) || b.contains(&a)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unusable_ranges_are_refused_with_the_reason() {
        let cases = [
            ("10.8.0.5/16", "--pod-range 10.8.0.5/16 has host bits set; the network is 10.8.0.0/16"),
            ("10.8.0.0/31", "--pod-range 10.8.0.0/31 needs a prefix length from 8 to 30"),
            ("127.0.0.0/16", "--pod-range 127.0.0.0/16 is reserved for special use; choose a private range"),
            ("10.0.0.0/8", "--service-range 10.96.0.0/16 overlaps --pod-range 10.0.0.0/8; change one of them"),
        ];
        for (range, expected) in cases {
            let config = Config::new("data").with_cluster_range(range.parse().unwrap());
            assert_eq!(config.validate().unwrap_err().to_string(), expected);
        }
        Config::new("data").with_cluster_range("10.8.0.0/28".parse().unwrap()).validate().unwrap();
    }
}
