//! IPAddress: the record that an address is allocated, named after that address.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::validation::ip;
use crate::{Column, Context, Field, Resource, Strategy, table};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    short_names: &["ip"],
    name_format: ip::canonical_ip_faults,
    columns: &[Column::NAME, Column::text("ParentRef", "The object that has the address.", parent)],
    ..Resource::new(super::V1, "IPAddress", "ipaddresses", &IpAddress)
};

fn parent(address: &Value) -> String {
    let parent = address.at("spec.parentRef");
    let join = |parts: &[&str], separator| table::join(parts.iter().filter(|part| !part.is_empty()), separator);
    let resource = join(&[parent.str_at("resource"), parent.str_at("group")], ".").to_lowercase();
    table::or(join(&[&resource, parent.str_at("namespace"), parent.str_at("name")], "/"), "<none>")
}

struct IpAddress;

impl Strategy for IpAddress {
    fn validate(&self, address: Field, _: Context) {
        let parent = address.field("spec.parentRef").require_set("");
        parent.optional("group").dns_subdomain();
        parent.required("resource").format(names::path_segment);
        parent.required("name").format(names::path_segment);
        parent.optional("namespace").format(names::path_segment);
    }

    fn validate_update(&self, address: Field, old: &Value, context: Context) {
        self.validate(address.keeps("spec.parentRef", old), context);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn rules() {
        let parent = json!({"resource": "services", "namespace": "n", "name": "s"});
        let address = json!({"metadata": {"name": "2001:db8::1"}, "spec": {"parentRef": parent}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, address.clone(), &[
            ("/metadata/name",  json!("2001:db8:0::1"), &["metadata.name Invalid"]),
            ("/spec/parentRef", json!(null),            &["spec.parentRef Required"]),
        ]);
        let stored = create(&RESOURCE, address);
        check_updates(&RESOURCE, &stored, "", &[("/spec/parentRef/name", json!("t"), &["spec.parentRef Invalid"])]);
        assert_eq!(row(&RESOURCE, &stored), "2001:db8::1|services/n/s");
    }
}
