//! ServiceCIDR: the ranges that cluster IPs are allocated from.

use keelson_primitives::JsonExt;
use serde_json::Value;

use crate::validation::ip;
use crate::{Column, Context, Field, Resource, Strategy, Subresource, table};

pub const RESOURCE: Resource = Resource {
    namespaced: false,
    subresources: &[Subresource::STATUS],
    keeps_status_on_create: true,
    columns: &[
        Column::NAME,
        Column::text("CIDRs", "The ranges.", |ranges| table::join(ranges.strings_at("spec.cidrs"), ",")),
        Column::AGE,
    ],
    ..Resource::new(super::V1, "ServiceCIDR", "servicecidrs", &ServiceCidr)
};

struct ServiceCidr;

impl Strategy for ServiceCidr {
    fn prepare_create(&self, object: &mut Value, context: Context) {
        if context.gates.enabled("ServiceCIDRStatusFieldWiping") {
            object.ensure_object("status").clear();
        }
    }

    fn validate(&self, object: Field, _: Context) {
        let ranges = object.field("spec.cidrs").require("at least one CIDR required");
        if ranges.len() > 2 {
            return ranges.invalid("may only hold up to 2 values");
        }
        let well_formed = ranges.passes(|ranges| ranges.items().for_each(Field::canonical_range));
        let rule = "may specify no more than one IP for each IP family, i.e 192.168.0.0/24 and 2001:db8::/64";
        ranges.when(well_formed).must(ip::one_per_family(ranges.strings_at("")), rule);
    }

    fn validate_update(&self, object: Field, old: &Value, context: Context) {
        let (ranges, old_ranges) = (object.field("spec.cidrs"), old.items_at("spec.cidrs"));
        let adds_a_family = (old_ranges.len(), ranges.len()) == (1, 2);
        if !adds_a_family && ranges.len() != old_ranges.len() {
            return ranges.invalid("field is immutable");
        }
        let kept = ranges.passes(|ranges| ranges.items().zip(old_ranges).for_each(|(new, old)| _ = new.immutable(old)));
        if kept && adds_a_family {
            self.validate(object, context);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create};
    use serde_json::json;

    #[test]
    fn rules() {
        let ranges = json!({"spec": {"cidrs": ["10.0.0.0/24"]}});
        #[rustfmt::skip]
        check_creates(&RESOURCE, ranges.clone(), &[
            ("/spec/cidrs/0", json!("10.0.0.1/24"), &["spec.cidrs[0] Invalid"]),
            ("/spec/cidrs/1", json!("10.1.0.0/24"), &["spec.cidrs Invalid"]),
        ]);
        #[rustfmt::skip]
        check_updates(&RESOURCE, &create(&RESOURCE, ranges), "", &[
            ("/spec/cidrs/0", json!("10.1.0.0/24"),   &["spec.cidrs[0] Invalid"]),
            ("/spec/cidrs/1", json!("2001:db8::/64"), &[]),
        ]);
    }
}
