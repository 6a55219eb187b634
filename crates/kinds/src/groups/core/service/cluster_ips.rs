//! The rules for a Service's cluster IPs and IP families.

use keelson_primitives::{FieldErrors, JsonExt};
use serde_json::Value;

use super::{has_cluster_ip, is_headless};
use crate::validation::{Seen, Walk, ip};
use crate::{Context, Field};

/// Checks `clusterIP`, `clusterIPs`, `ipFamilies` and `ipFamilyPolicy`, which must make sense before allocation.
pub fn validate_cluster_ips(service: &Value, errors: &mut FieldErrors) {
    errors.extend(Walk::errors(service, |service| validate(service.field("spec"), None)));
}

/// Without a context, ambiguous spellings of an address pass; the check of the whole Service finds them.
pub fn validate(spec: Field, context: Option<Context>) {
    if !has_cluster_ip(&spec) {
        return;
    }
    let (addresses, families) = (spec.field("clusterIPs"), spec.field("ipFamilies"));
    match spec.str_at("clusterIP") {
        "" => addresses.unless_empty().invalid("must be empty when `clusterIP` is not specified"),
        primary => _ = addresses.require("").must(addresses[0] == primary, "first value must match `clusterIP`"),
    }
    let mut seen = Seen::new();
    families.items().for_each(|family| _ = family.one_of(&["IPv4", "IPv6"]).unique(&mut seen));
    spec.optional("ipFamilyPolicy").one_of(&["PreferDualStack", "RequireDualStack", "SingleStack"]);

    let well_formed = addresses.passes(|addresses| {
        for (index, address) in addresses.items().enumerate() {
            match context {
                _ if index == 0 && address.str() == "None" => {
                    addresses.must(addresses.len() == 1, "'None' must be the first and only value");
                }
                Some(context) => _ = address.legacy_ip(context),
                None => _ = address.when(ip::parse(address.str()).is_none()).canonical_ip(),
            }
        }
    });
    addresses.must(addresses.len() <= 2, "may only hold up to 2 values");
    if well_formed && !is_headless(&spec) {
        addresses
            .must(ip::one_per_family(addresses.strings_at("")), "may specify no more than one IP for each IP family");
        for (index, (address, family)) in addresses.items().zip(families.strings_at("")).enumerate() {
            let other_family = if ip::parse(address.str()).is_some_and(|ip| ip.is_ipv4()) { "IPv6" } else { "IPv4" };
            if family == other_family {
                address.invalid(&format!("expected an {family} value as indicated by `ipFamilies[{index}]`"));
            }
        }
    }
}

/// A second address and family may be added or given up; nothing else may change.
pub fn validate_change(spec: Field, old: &Value) {
    if !has_cluster_ip(&spec) || !has_cluster_ip(old) {
        return;
    }
    let headless = (is_headless(old), is_headless(&spec));
    let single_stack = spec.str_at("ipFamilyPolicy") == "SingleStack";
    let lists =
        [("clusterIPs", "clusterIP", headless != (true, true)), ("ipFamilies", "ipFamily", headless == (false, false))];
    for (name, item, applies) in lists {
        let (list, before) = (spec.field(name).when(applies), old.items_at(name));
        if list.is_empty() && !before.is_empty() {
            list.index(0).invalid(&format!("primary {item} can not be unset"));
            continue;
        }
        if let Some((changed, _)) = list.items().zip(before).find(|(new, old)| new.value != *old) {
            changed.invalid("may not change once set");
        }
        if list.len() < before.len() && !single_stack {
            let place =
                if name == "clusterIPs" { spec.field("ipFamilyPolicy") } else { spec.field("clusterIPs").index(0) };
            place
                .when(applies)
                .invalid(&format!("`ipFamilyPolicy` must be set to 'SingleStack' when releasing the secondary {item}"));
        }
    }
}
