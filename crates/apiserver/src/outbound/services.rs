//! Finds what stands behind a Service.
//!
//! An endpoint is dialled directly, since a server without a node has no rules for cluster IPs.

use std::io;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use keelson_primitives::JsonExt;
use keelson_store::{Collection, Filter};
use serde_json::Value;

use super::{Endpoint, Locate, Place, SetupError, Trust};
use crate::registry::Registry;

/// The cluster's Services, as of every acknowledged write.
#[derive(Clone)]
pub struct Services {
    services: Collection,
    slices: Collection,
    endpoints: Collection,
}

impl Services {
    pub(crate) fn new(registry: &Registry) -> Self {
        let [services, slices, endpoints] = ["services", "endpointslices.discovery.k8s.io", "endpoints"]
            .map(|name| registry.builtin(name).collection.clone());
        Self { services, slices, endpoints }
    }

    /// What a webhook's `clientConfig` describes.
    pub fn endpoint(&self, client_config: &Value) -> Result<Endpoint, SetupError> {
        let trust = match client_config.str_at("caBundle") {
            "" => Trust::System,
            bundle => {
                let pem =
                    BASE64_STANDARD.decode(bundle).map_err(|_| SetupError::Tls("caBundle is not base64".into()))?;
                Trust::Bundle(String::from_utf8_lossy(&pem).into_owned())
            }
        };
        let Some(service) = client_config.opt_at("service") else {
            return Ok(Endpoint { trust, ..Endpoint::new(client_config.str_at("url"))? });
        };
        let (namespace, name) = (service.str_at("namespace"), service.str_at("name"));
        let port = u16::try_from(service.i64_at("port").unwrap_or(443)).map_err(|_| SetupError::Url)?;
        let path = service.str_at("path").trim_start_matches('/');
        let endpoint = Endpoint::new(&format!("https://{name}.{namespace}.svc:{port}/{path}"))?;
        Ok(Endpoint { trust, locate: Some(self.locate(namespace, name, port)), ..endpoint })
    }

    /// Picks one ready endpoint of a Service's `port`, at random.
    pub fn locate(&self, namespace: &str, name: &str, port: u16) -> Locate {
        let (services, namespace, name) = (self.clone(), namespace.to_owned(), name.to_owned());
        Arc::new(move || services.pick(&namespace, &name, port).map_err(io::Error::other))
    }

    fn pick(&self, namespace: &str, name: &str, port: u16) -> Result<Place, String> {
        let service = self.services.get(namespace, name).ok_or_else(|| format!("service {name:?} not found"))?;
        let service = service.to_value();
        if service.str_at("spec.type") == "ExternalName" {
            return Ok(Place { host: service.str_at("spec.externalName").to_owned(), port });
        }
        let is_wanted = |it: &&Value| it.int_at("port") == i64::from(port) && it.str_at("protocol") == "TCP";
        let service_port = service.items_at("spec.ports").iter().find(is_wanted);
        let port_name =
            service_port.ok_or_else(|| format!("no service port {port} found for service {name:?}"))?.str_at("name");

        let (snapshot, nearby) = (self.slices.snapshot(), Filter::in_namespace(namespace));
        let slices = snapshot.select(&nearby, None);
        let own = slices.filter(|slice| slice.labels().get("kubernetes.io/service-name") == Some(name));
        let slices: Vec<_> = own.map(|slice| slice.to_value()).collect();
        let mut places = ready_in_slices(&slices, port_name, service.strings_at("spec.ipFamilies").next());
        // Nothing mirrors hand-written Endpoints where no controllers run.
        if slices.is_empty()
            && let Some(endpoints) = self.endpoints.get(namespace, name)
        {
            for subset in endpoints.to_value().items_at("subsets") {
                let addresses = subset.items_at("addresses").iter();
                places.extend(addresses.filter_map(|address| place(subset, port_name, address.str_at("ip"))));
            }
        }
        fastrand::choice(places).ok_or_else(|| format!("no endpoints available for service {name:?}"))
    }
}

/// The ready endpoints of the Service's first family or, failing that, of the other.
fn ready_in_slices(slices: &[Value], port_name: &str, family: Option<&str>) -> Vec<Place> {
    let of_family = |family: &str| {
        let mut places = Vec::new();
        for slice in slices.iter().filter(|slice| slice.str_at("addressType") == family) {
            let ready = slice.items_at("endpoints").iter().filter(|it| *it.at("conditions.ready") != false);
            places.extend(ready.filter_map(|it| place(slice, port_name, it.strings_at("addresses").next()?)));
        }
        places
    };
    let families = if family == Some("IPv6") { ["IPv6", "IPv4"] } else { ["IPv4", "IPv6"] };
    families.into_iter().map(of_family).find(|places| !places.is_empty()).unwrap_or_default()
}

fn place(holder: &Value, port_name: &str, ip: &str) -> Option<Place> {
    let port = holder.items_at("ports").iter().find(|port| port.str_at("name") == port_name)?;
    Some(Place { host: ip.to_owned(), port: port.i64_at("port")?.try_into().ok()? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_ready_endpoints_of_the_port_and_the_first_family_count() {
        let slice = |family, endpoints| {
            let ports = json!([{"name": "metrics", "port": 9090}, {"name": "https", "port": 8443}]);
            json!({"addressType": family, "ports": ports, "endpoints": endpoints})
        };
        let unready = json!({"addresses": ["10.0.0.1"], "conditions": {"ready": false}});
        let slices = [
            slice("IPv4", json!([unready, {"addresses": ["10.0.0.2", "10.0.0.3"]}])),
            slice("IPv6", json!([{"addresses": ["fd00::2"], "conditions": {"ready": true}}])),
        ];
        let at = |host: &str| vec![Place { host: host.into(), port: 8443 }];
        assert_eq!(ready_in_slices(&slices, "https", Some("IPv4")), at("10.0.0.2"));
        assert_eq!(ready_in_slices(&slices, "https", Some("IPv6")), at("fd00::2"));
        assert_eq!(ready_in_slices(&slices[1..], "https", Some("IPv4")), at("fd00::2"));
        assert_eq!(ready_in_slices(&slices, "other", None), []);
    }
}
