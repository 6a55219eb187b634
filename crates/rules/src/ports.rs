//! Transport protocols, and the node ports that pods claim.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

/// The protocol of a container or Service port.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    /// The default.
    #[default]
    Tcp,
    /// UDP.
    Udp,
    /// SCTP.
    Sctp,
}

impl Protocol {
    /// The name in the API.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// A port on the node that leads to a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostPort {
    /// The node address to listen on; `None` for all of them.
    pub address: Option<IpAddr>,
    /// The protocol of both ports.
    pub protocol: Protocol,
    /// The port on the node.
    pub port: u16,
    /// The port in the pod.
    pub container_port: u16,
}

impl HostPort {
    /// Whether one node cannot give out both.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        (self.protocol, self.port) == (other.protocol, other.port)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use crate::PodNeeds;

    #[test]
    fn ports_conflict_when_protocol_and_address_overlap() {
        let claim = |address: &str, protocol: &str| {
            let port = json!({"containerPort": 80, "hostPort": 8080, "hostIP": address, "protocol": protocol});
            serde_json::from_value::<PodNeeds>(json!({"containers": [{"ports": [port]}]})).unwrap().host_ports[0]
        };
        assert!(claim("", "TCP").conflicts_with(&claim("10.0.0.1", "TCP")));
        assert!(claim("10.0.0.1", "TCP").conflicts_with(&claim("0.0.0.0", "TCP")));
        assert!(!claim("10.0.0.2", "TCP").conflicts_with(&claim("10.0.0.1", "TCP")));
        assert!(!claim("", "UDP").conflicts_with(&claim("", "TCP")));
    }
}
