//! Settles a Service's `ipFamilyPolicy` and `ipFamilies` against the families that the cluster has.

use std::net::IpAddr;

use keelson_primitives::{FieldErrors, FieldPath, JsonExt};
use serde_json::Value;

use super::is_headless;

const POLICY: &str = "spec.ipFamilyPolicy";
pub const FAMILIES: &str = "spec.ipFamilies";
pub const IPS: &str = "spec.clusterIPs";

pub fn family_of(address: IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

/// `configured` has the cluster's default family first.
pub fn settle(service: &mut Value, old: Option<&Value>, configured: &[&str]) -> Result<(), FieldErrors> {
    // A Service does not gain or lose an address just because the cluster's families changed.
    if let Some(old) = old
        && service.str_at(POLICY) == "PreferDualStack"
        && [POLICY, FAMILIES, IPS, "spec.type"].iter().all(|path| service.at(path) == old.at(path))
    {
        return Ok(());
    }
    // With neither an address nor pods, the families only label endpoints that someone else maintains.
    let unconstrained = is_headless(service) && !service.has("spec.selector");
    if !service.has(POLICY) {
        let fallback = if unconstrained { "RequireDualStack" } else { "SingleStack" };
        service.set_at(POLICY, old.and_then(|old| old.at(POLICY).as_str()).unwrap_or(fallback));
    }
    let mut errors = FieldErrors::new();
    keelson_kinds::validate_cluster_ips(service, &mut errors);
    errors.into_result()?;

    let mut errors = FieldErrors::new();
    check_counts(service, old, &mut errors);
    infer_from_addresses(service, configured, &mut errors);
    errors.into_result()?;

    let available = if unconstrained { &["IPv4", "IPv6"] } else { configured };
    check_available(service, available)?;
    let wanted = if service.str_at(POLICY) == "SingleStack" { 1 } else { 2 };
    let families = service.ensure_array(FAMILIES);
    for family in configured.iter().chain(available) {
        if families.len() < wanted && !families.iter().any(|listed| listed == family) {
            families.push((*family).into());
        }
    }
    Ok(())
}

/// Only a single-stack Service has one family, and only a change of policy gives up the second.
fn check_counts(service: &mut Value, old: Option<&Value>, errors: &mut FieldErrors) {
    let policy = service.at(POLICY).clone();
    for (path, one, many) in [(IPS, "cluster IP", "cluster IPs"), (FAMILIES, "IP family", "IP families")] {
        let (count, before) = (service.items_at(path).len(), old.map_or(&[][..], |old| old.items_at(path)));
        if policy != "SingleStack" {
            if count > 0 && count < before.len() {
                errors.invalid(POLICY, policy.clone(), format!("must be 'SingleStack' to release the secondary {one}"));
            }
        } else if count > 1 && service.items_at(path) == before {
            service.ensure_array(path).truncate(1);
        } else if count > 1 {
            let rule = format!("must be 'RequireDualStack' or 'PreferDualStack' when multiple {many} are specified");
            errors.invalid(POLICY, policy.clone(), rule);
        }
    }
}

fn infer_from_addresses(service: &mut Value, configured: &[&str], errors: &mut FieldErrors) {
    let of_addresses: Vec<_> = service.strings_at(IPS).map_while(|ip| ip.parse().ok()).map(family_of).collect();
    for (i, family) in of_addresses.into_iter().enumerate().skip(service.items_at(FAMILIES).len()) {
        if configured.contains(&family) {
            service.ensure_array(FAMILIES).push(family.into());
        } else {
            let fault = format!("{family} is not configured on this cluster");
            errors.invalid(FieldPath::new(IPS).index(i), service.at(IPS).clone(), fault);
        }
    }
}

fn check_available(service: &Value, available: &[&str]) -> Result<(), FieldErrors> {
    let mut errors = FieldErrors::new();
    if service.str_at(POLICY) == "RequireDualStack" && available.len() < 2 {
        errors.invalid(POLICY, "RequireDualStack", "this cluster is not configured for dual-stack services");
    }
    for (i, family) in service.strings_at(FAMILIES).enumerate().filter(|(_, family)| !available.contains(family)) {
        errors.invalid(FieldPath::new(FAMILIES).index(i), family, "not configured on this cluster");
    }
    errors.into_result()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn families_follow_policy_and_cluster() {
        let (single, dual) = (&["IPv4"][..], &["IPv6", "IPv4"][..]);
        #[rustfmt::skip]
        let cases = [
            ("default family",       dual,   json!({}),                                     Ok("IPv6")),
            ("both if preferred",    dual,   json!({"ipFamilyPolicy": "PreferDualStack"}),  Ok("IPv6 IPv4")),
            ("one if that is all",   single, json!({"ipFamilyPolicy": "PreferDualStack"}),  Ok("IPv4")),
            ("required but missing", single, json!({"ipFamilyPolicy": "RequireDualStack"}), Err(POLICY)),
            ("foreign family",       single, json!({"ipFamilies": ["IPv6"]}),               Err("spec.ipFamilies[0]")),
            ("two need a policy",    dual,   json!({"ipFamilies": ["IPv4", "IPv6"]}),       Err(POLICY)),
            ("from the address",     dual,   json!({"clusterIP": "10.0.0.1", "clusterIPs": ["10.0.0.1"]}), Ok("IPv4")),
            ("headless, no pods",    single, json!({"clusterIP": "None", "clusterIPs": ["None"]}), Ok("IPv4 IPv6")),
        ];
        for (case, configured, spec, expected) in cases {
            let mut service = json!({"spec": spec});
            let outcome = settle(&mut service, None, configured).map_err(|errors| errors[0].path.to_string());
            let families = outcome.map(|()| service.strings_at(FAMILIES).collect::<Vec<_>>().join(" "));
            assert_eq!(families.as_deref().map_err(String::as_str), expected, "{case}");
        }
    }
}
