//! Where the `[SCHEME:]NAME[:PORT]` of a proxy path leads.

use std::net::SocketAddr;
use std::time::Duration;

use keelson_admission::Lookup;
use keelson_primitives::{JsonExt, Status};
use keelson_store::Filter;
use serde_json::Value;
use tokio_rustls::TlsConnector;

use super::exchange::Fault;
use super::kubelet::{self, Errand};
use crate::NodeStream;
use crate::call::Call;
use crate::outbound::guard::Reach;
use crate::registry::Registry;

pub const DIAL_DEADLINE: Duration = Duration::from_secs(30);

pub enum Destination {
    /// The kubelet API of the node with this name.
    Kubelet(String),
    Socket {
        address: Dialable,
        tls: bool,
    },
}

/// An address that has passed the guard. It is never a name, so what was checked is what is dialled.
#[derive(Clone, Copy, Debug)]
pub struct Dialable(SocketAddr);

impl Dialable {
    /// Whoever may write a status chooses the address, and must not reach the server's own machine or its cloud's
    /// metadata that way.
    fn new(ip: &str, port: u16) -> Result<Self, Status> {
        let allowed = ip.parse().ok().filter(|ip| Reach::Routable.allows(*ip));
        allowed.map(|ip| Self(SocketAddr::new(ip, port))).ok_or_else(|| Status::bad_request("address not allowed"))
    }
}

impl Destination {
    pub fn of(call: &Call<'_>) -> Result<Self, Status> {
        let (served, namespace, id) = (call.served, call.target.namespace, call.target.name);
        let invalid = || Status::bad_request(format!("invalid {} request {id:?}", served.resource.singular()));
        let (tls, name, port) = split(id).ok_or_else(invalid)?;
        let object = served.collection.get(namespace, name).ok_or_else(|| Status::not_found(&served.name, name))?;
        let object = object.to_value();
        let number = |default: i64| {
            let number = if port.is_empty() { u16::try_from(default).ok() } else { port.parse().ok() };
            number.filter(|number| *number != 0).ok_or_else(invalid)
        };
        let address = match served.name.as_str() {
            "services" => service_backend(&call.server.registry, &object, port, id)?,
            "pods" => {
                let mut ports = object.items_at("spec.containers").iter().flat_map(|it| it.items_at("ports"));
                let first = ports.next().and_then(|port| port.i64_at("containerPort"));
                Dialable::new(object.str_at("status.podIP"), number(first.unwrap_or(if tls { 443 } else { 80 }))?)?
            }
            _ => {
                let kubelet = kubelet::port(&object);
                match number(kubelet.into())? {
                    port if port == kubelet => return Ok(Self::Kubelet(name.to_owned())),
                    port => Dialable::new(node_ip(&object), port)?,
                }
            }
        };
        Ok(Self::Socket { address, tls })
    }

    /// The value of the `Host` header.
    pub fn host(&self) -> String {
        match self {
            Self::Kubelet(node) => node.clone(),
            Self::Socket { address, .. } => address.0.to_string(),
        }
    }

    pub async fn dial(&self, call: &Call<'_>) -> Result<Box<dyn NodeStream>, Fault> {
        let (address, tls) = match self {
            Self::Kubelet(node) => return kubelet::dial(call.server, node, Errand::Proxy).await,
            Self::Socket { address, tls } => (address.0, *tls),
        };
        let connect = async {
            let socket = Reach::Routable.dial_any([address]).await?;
            if !tls {
                return Ok::<Box<dyn NodeStream>, Fault>(Box::new(socket));
            }
            let connector = TlsConnector::from(keelson_pki::unverified_client_config()?);
            Ok(Box::new(connector.connect(address.ip().into(), socket).await?))
        };
        tokio::time::timeout(DIAL_DEADLINE, connect).await?
    }
}

/// Whether TLS is wanted, the name, and the port, which may be empty.
fn split(id: &str) -> Option<(bool, &str, &str)> {
    let parts = match id.split(':').collect::<Vec<_>>()[..] {
        [name] => (false, name, ""),
        [name, port] | ["" | "http", name, port] => (false, name, port),
        ["https", name, port] => (true, name, port),
        _ => return None,
    };
    (!parts.1.is_empty()).then_some(parts)
}

fn node_ip(node: &Value) -> &str {
    let of_type = |wanted| node.items_at("status.addresses").iter().find(|address| address.str_at("type") == wanted);
    of_type("InternalIP").or_else(|| of_type("ExternalIP")).map_or("", |address| address.str_at("address"))
}

/// One ready pod behind the service, at random. `port` is the number or the name of one of the service's ports.
fn service_backend(registry: &Registry, service: &Value, port: &str, id: &str) -> Result<Dialable, Status> {
    let port_name = match port.parse::<i64>() {
        Err(_) => port,
        Ok(number) => {
            let found = service.items_at("spec.ports").iter().find(|port| port.int_at("port") == number);
            let missing = || format!("no service port {number} found for service {:?}", service.name());
            found.ok_or_else(|| Status::unavailable(missing()))?.str_at("name")
        }
    };
    let mut backends = Vec::new();
    let mut add = |holder: &Value, ip: &str, pod: &Value| {
        let port = holder.items_at("ports").iter().find(|port| port.str_at("name") == port_name);
        let port = port.and_then(|port| u16::try_from(port.i64_at("port")?).ok());
        backends.extend(port.map(|port| (ip.to_owned(), port, pod.clone())));
    };
    let slices = registry.builtin("endpointslices.discovery.k8s.io").collection.snapshot();
    for slice in slices.select(&Filter::in_namespace(service.namespace()), None) {
        if slice.labels().get("kubernetes.io/service-name") == Some(service.name()) {
            let slice = slice.to_value();
            let ready = slice.items_at("endpoints").iter().filter(|it| *it.at("conditions.ready") != false);
            ready.for_each(|it| add(&slice, it.strings_at("addresses").next().unwrap_or_default(), it.at("targetRef")));
        }
    }
    // Nothing mirrors hand-written Endpoints where no controllers run.
    let endpoints = registry.get("endpoints", service.namespace(), service.name()).unwrap_or_default();
    for subset in endpoints.items_at("subsets") {
        subset.items_at("addresses").iter().for_each(|it| add(subset, it.str_at("ip"), it.at("targetRef")));
    }

    fastrand::shuffle(&mut backends);
    // Endpoints can name any address, so only that of a pod of the service's own namespace is believed.
    let genuine = backends.iter().filter(|(ip, _, reference)| {
        let pod = registry.get("pods", service.namespace(), reference.str_at("name")).unwrap_or_default();
        reference.str_at("kind") == "Pod" && pod.items_at("status.podIPs").iter().any(|own| own.str_at("ip") == ip)
    });
    let dialable = genuine.filter_map(|(ip, port, _)| Dialable::new(ip, *port).ok()).next();
    dialable.ok_or_else(|| Status::unavailable(format!("no endpoints available for service {id:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn local_addresses_are_refused_in_every_spelling() {
        #[rustfmt::skip]
        let refused = [
            "", "localhost", "127.1", "127.0.0.1", "127.9.9.9", "0.0.0.0", "0.1.2.3", "169.254.1.2", "224.0.0.1",
            "255.255.255.255", "::", "::1", "fe80::1", "febf::1", "ff02::1", "::ffff:127.0.0.1", "::ffff:169.254.1.2",
            "::127.0.0.1", "64:ff9b::169.254.1.2",
        ];
        for ip in refused {
            assert!(Dialable::new(ip, 80).is_err(), "{ip}");
        }
        for ip in ["10.244.0.5", "192.0.2.1", "fd00::5", "2001:db8::1", "::ffff:10.244.0.5"] {
            assert!(Dialable::new(ip, 80).is_ok(), "{ip}");
        }
    }

    #[test]
    fn a_name_may_carry_a_scheme_and_a_port() {
        #[rustfmt::skip]
        let cases = [
            ("a",        Some((false, "a", ""))),
            ("a:web",    Some((false, "a", "web"))),
            ("https:a:", Some((true, "a", ""))),
            ("ftp:a:21", None),
            (":80",      None),
        ];
        for (id, expected) in cases {
            assert_eq!(split(id), expected, "{id}");
        }
    }
}
