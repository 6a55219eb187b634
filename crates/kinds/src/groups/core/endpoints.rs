//! Endpoints, which EndpointSlice replaces.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::defaults::Defaults;
use crate::{Column, Context, Field, Resource, Strategy, table};

pub const RESOURCE: Resource = Resource {
    short_names: &["ep"],
    allow_create_on_update: true,
    deprecation: Some("v1 Endpoints is deprecated in v1.33+; use discovery.k8s.io/v1 EndpointSlice"),
    columns: &[Column::NAME, Column::text("Endpoints", "The ready addresses, with their ports.", summary), Column::AGE],
    ..Resource::new(super::V1, "Endpoints", "endpoints", &Endpoints)
};

fn summary(endpoints: &Value) -> String {
    let mut all = Vec::new();
    for subset in endpoints.items_at("subsets") {
        let addresses = || subset.items_at("addresses").iter().map(|address| address.str_at("ip"));
        if !subset.has("ports") {
            all.extend(addresses().map(str::to_owned));
        }
        for port in subset.items_at("ports").iter().map(|port| port.int_at("port")) {
            all.extend(
                addresses().map(|ip| if ip.contains(':') { format!("[{ip}]:{port}") } else { format!("{ip}:{port}") }),
            );
        }
    }
    match (endpoints.has("subsets"), all.is_empty()) {
        (false, _) => "<none>".to_owned(),
        (true, true) => String::new(),
        (true, false) => table::first_few(all),
    }
}

struct Endpoints;

impl Strategy for Endpoints {
    fn default(&self, endpoints: &mut Value) {
        endpoints.each("subsets", |subset| _ = subset.each("ports", |port| _ = port.or_set_text("protocol", "TCP")));
    }

    fn validate(&self, endpoints: Field, context: Context) {
        for subset in endpoints.each("subsets") {
            let addressed = subset.has("addresses") || subset.has("notReadyAddresses");
            subset.when(!addressed).missing("must specify `addresses` or `notReadyAddresses`");
            for address in subset.each("addresses").chain(subset.each("notReadyAddresses")) {
                let ip = address.field("ip");
                ip.legacy_ip(context).inspect(|&parsed| ip.routable(parsed));
                address.optional("hostname").dns_label();
                address.optional("nodeName").dns_subdomain();
            }
            for port in subset.each("ports") {
                port.when(subset.items_at("ports").len() > 1).required("name");
                port.optional("name").dns_label();
                port.field("port").port();
                port.field("protocol").protocol();
                port.optional("appProtocol").qualified_name();
            }
        }
    }

    fn validate_update(&self, endpoints: Field, old: &Value, context: Context) {
        self.validate(endpoints.when(endpoints.at("subsets") != old.at("subsets")), context);
    }

    fn warn(&self, endpoints: Field, _: &Value) {
        for subset in endpoints.each("subsets") {
            let addresses = subset.each("addresses").chain(subset.each("notReadyAddresses"));
            addresses.for_each(|address| address.field("ip").warn_of_ip());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let endpoints =
            json!({"subsets": [{"addresses": [{"ip": "10.0.0.1"}, {"ip": "fd00::1"}], "ports": [{"port": 80}]}]});
        #[rustfmt::skip]
        check_creates(&RESOURCE, endpoints.clone(), &[
            ("/subsets/0/addresses",      json!([]),                        &["subsets[0] Required"]),
            ("/subsets/0/addresses/0/ip", json!("169.254.1.1"),             &["subsets[0].addresses[0].ip Invalid"]),
            ("/subsets/0/ports/1",        json!({"name": "b", "port": 81}), &["subsets[0].ports[0].name Required"]),
        ]);
        assert_eq!(row(&RESOURCE, &create(&RESOURCE, endpoints)), "a|10.0.0.1:80,[fd00::1]:80|5m");
    }
}
