//! The `discovery.k8s.io` group: EndpointSlice.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::validation::Seen;
use crate::{Column, Context, Field, Resource, Strategy, table};

pub const RESOURCES: &[Resource] = &[ENDPOINT_SLICES];

const ENDPOINT_SLICES: Resource = Resource {
    generation_tracks: &["endpoints", "ports", "addressType", "metadata.labels"],
    columns: &[
        Column::NAME,
        Column::string("AddressType", "The type of every address in the slice.", "addressType"),
        Column::text("Ports", "The ports that each endpoint has.", |slice| {
            table::first_few(slice.items_at("ports").iter().map(|port| match port.i64_at("port") {
                Some(number) => number.to_string(),
                None => port.at("name").as_str().unwrap_or("*").to_owned(),
            }))
        }),
        Column::text("Endpoints", "The addresses of the endpoints.", |slice| {
            table::first_few(slice.items_at("endpoints").iter().flat_map(|endpoint| endpoint.strings_at("addresses")))
        }),
        Column::AGE,
    ],
    ..Resource::new(("discovery.k8s.io", "v1"), "EndpointSlice", "endpointslices", &EndpointSlice)
};

struct EndpointSlice;

impl Strategy for EndpointSlice {
    fn default(&self, slice: &mut Value) {
        slice.each("ports", |port| _ = port.or_set("name", "").or_set("protocol", "TCP"));
    }

    fn prepare_create(&self, slice: &mut Value, _: Context) {
        // Only a version that is no longer served could write this.
        slice.each("endpoints", |endpoint| _ = endpoint.remove_at("deprecatedTopology"));
    }

    fn prepare_update(&self, slice: &mut Value, old: &Value, context: Context) {
        if slice.at("endpoints") != old.at("endpoints") {
            self.prepare_create(slice, context);
        }
    }

    fn validate(&self, slice: Field, context: Context) {
        self.validate_update(slice, &Value::Null, context);
    }

    fn validate_update(&self, slice: Field, old: &Value, context: Context) {
        let address_type = slice.field("addressType");
        address_type.require("").one_of(&["FQDN", "IPv4", "IPv6"]);
        address_type.when(!old.is_null()).immutable(old.at("addressType"));
        for endpoint in slice.optional("endpoints").if_changed(old.at("endpoints")).max_items(1000).items() {
            validate_endpoint(endpoint, address_type.str(), context);
        }
        let mut port_names = Seen::new();
        for port in slice.optional("ports").max_items(20_000).items() {
            port.field("name").unique(&mut port_names).unless_empty().dns_label();
            port.field("protocol").protocol();
            port.optional("appProtocol").qualified_name();
        }
    }

    fn warn(&self, slice: Field, _: &Value) {
        slice.when(slice.str_at("addressType") == "FQDN").warn("spec.addressType: FQDN endpoints are deprecated");
    }
}

fn validate_endpoint(endpoint: Field, address_type: &str, context: Context) {
    let addresses = endpoint.field("addresses");
    addresses.require("must contain at least 1 address").max_items(100);
    for address in addresses.items() {
        let ip = match address_type {
            "IPv4" => address.legacy_ip(context),
            "IPv6" => address.canonical_ip(),
            "FQDN" => {
                validate_domain_name(address);
                None
            }
            _ => None,
        };
        match ip {
            Some(ip) if ip.is_ipv4() == (address_type == "IPv4") => address.routable(ip),
            Some(_) => address.reported_at(addresses).invalid(&format!("must be an {address_type} address")),
            None => {}
        }
    }
    endpoint.optional("nodeName").dns_subdomain();
    endpoint.optional("hostname").dns_label();
    let formats = [("hints.forZones", names::label_value as fn(&str) -> _), ("hints.forNodes", names::dns_subdomain)];
    for (hints, format) in formats {
        let mut seen = Seen::new();
        for hint in endpoint.optional(hints).max_items(8).items() {
            hint.field("name").unique(&mut seen).format(format);
        }
    }
}

fn validate_domain_name(address: Field) {
    let name = address.require("").str();
    let name = name.strip_suffix('.').unwrap_or(name);
    if address.unless_empty().passes(|address| _ = address.text_format(name, names::dns_subdomain)) {
        address.must(name.contains('.'), "should be a domain with at least two segments separated by dots");
        name.split('.').for_each(|label| _ = address.text_format(label, names::dns_label));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row, update};
    use serde_json::json;

    #[test]
    fn rules() {
        let slice = json!({"addressType": "IPv4", "endpoints": [{"addresses": ["10.0.0.1"]}], "ports": [{"port": 80}]});
        #[rustfmt::skip]
        check_creates(&ENDPOINT_SLICES, slice.clone(), &[
            ("/addressType",             json!("IP"),         &["addressType NotSupported"]),
            ("/endpoints/0/addresses",   json!([]),           &["endpoints[0].addresses Required"]),
            ("/endpoints/0/addresses/0", json!("127.0.0.1"),  &["endpoints[0].addresses[0] Invalid"]),
            ("/endpoints/0/addresses/0", json!("10.0.0.01"),  &["endpoints[0].addresses[0] Invalid"]),
            ("/ports/1",                 json!({"port": 81}), &["ports[1].name Duplicate"]),
        ]);
        let stored = create(&ENDPOINT_SLICES, slice);
        check_updates(&ENDPOINT_SLICES, &stored, "", &[("/addressType", json!("FQDN"), &["addressType Invalid"])]);
        let labelled = update(&ENDPOINT_SLICES, &stored, "", "/metadata/labels/a", json!("b"));
        assert_eq!(labelled.int_at("metadata.generation"), 2);
        assert_eq!(row(&ENDPOINT_SLICES, &stored), "a|IPv4|80|10.0.0.1|5m");
    }
}
