//! The table of Services.

use std::collections::BTreeSet;

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::{Column, table};

pub const COLUMNS: &[Column] = &[
    Column::NAME,
    Column::string("Type", "How the service is exposed.", "spec.type"),
    Column::string_or("Cluster-IP", "Its address in the cluster.", "spec.clusterIP", "<none>"),
    Column::text("External-IP", "Its addresses from outside.", external_addresses),
    Column::text("Port(s)", "Its ports, with their node ports.", ports),
    Column::AGE,
    Column::text("Selector", "The labels of its pods.", |service| table::labels(service.at("spec.selector"))).wide(),
];

fn external_addresses(service: &Value) -> String {
    let external_ips = service.strings_at("spec.externalIPs");
    match service.str_at("spec.type") {
        "ExternalName" => service.str_at("spec.externalName").to_owned(),
        "LoadBalancer" => {
            let ingresses = service.items_at("status.loadBalancer.ingress").iter();
            let assigned: BTreeSet<_> =
                ingresses.filter_map(|i| i.at("ip").as_str().or(i.at("hostname").as_str())).collect();
            table::or(table::join(assigned.into_iter().chain(external_ips), ","), "<pending>")
        }
        _ => table::or(table::join(external_ips, ","), "<none>"),
    }
}

fn ports(service: &Value) -> String {
    let describe = |port: &Value| {
        let node_port = port.i64_at("nodePort").map(|number| format!(":{number}")).unwrap_or_default();
        format!("{}{node_port}/{}", port.int_at("port"), port.str_at("protocol"))
    };
    table::or(table::join(service.items_at("spec.ports").iter().map(describe), ","), "<none>")
}
