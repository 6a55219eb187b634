//! The rules for names and amounts of compute resources.

use keelson_primitives::{JsonExt, Quantity, names};

use crate::Field;
use crate::validation::Ratchet;

/// The prefix of the resources that are pages of one size, such as `hugepages-2Mi`.
pub const HUGE_PAGES: &str = "hugepages-";

/// Resources that count objects, and so have no fractions.
pub const COUNTED: &[&str] = &[
    "pods",
    "resourcequotas",
    "services",
    "replicationcontrollers",
    "secrets",
    "configmaps",
    "persistentvolumeclaims",
    "services.nodeports",
    "services.loadbalancers",
];

/// Whether Kubernetes itself defines the resource.
pub fn is_native(name: &str) -> bool {
    !name.contains('/') || name.contains("kubernetes.io/")
}

/// Whether the resource is a well-named one of a third party. Its name must also fit in a quota's `requests.NAME`.
pub fn is_extended(name: &str) -> bool {
    !is_native(name) && !name.starts_with("requests.") && names::is_qualified_name(&format!("requests.{name}"))
}

/// Whether a container may be limited to more than it requests.
pub fn can_overcommit(name: &str) -> bool {
    is_native(name) && !name.starts_with(HUGE_PAGES)
}

/// Checks an amount of the named resource.
pub fn validate_amount(name: &str, amount: Field) {
    amount.non_negative_quantity();
    if COUNTED.contains(&name) || is_extended(name) {
        amount.must(amount.quantity().milli_value() % 1000 == 0, "must be an integer");
    }
}

/// Checks that the entry's name is a resource that a container can ask for.
pub fn validate_container_resource_name(name: &str, entry: Field) {
    entry.text_format(name, names::qualified_name);
    if name.contains('/') {
        let standard = is_native(name) || is_extended(name);
        entry.when(!standard).invalid_value(name, "doesn't follow extended resource name standard");
    } else if !matches!(name, "cpu" | "memory" | "ephemeral-storage") && !name.starts_with(HUGE_PAGES) {
        entry.invalid_value(name, "must be a standard resource for containers");
    }
}

/// Checks `limits` and `requests`, each alone and against the other.
pub fn validate_requirements(requirements: Field, validate_name: fn(&str, Field)) {
    let (limits, requests) = (requirements.field("limits"), requirements.field("requests"));
    let (mut has_huge_pages, mut has_cpu_or_memory) = (false, false);
    for (name, amount) in limits.entries().chain(requests.entries()) {
        validate_name(name, amount);
        validate_amount(name, amount);
        has_cpu_or_memory |= matches!(name, "cpu" | "memory");
        if let Some(page) = name.strip_prefix(HUGE_PAGES) {
            has_huge_pages = true;
            let page = Quantity::parse(page).ok().filter(|page| page.is_integer() && page.value() > 0);
            if page.is_none_or(|page| amount.quantity().value() % page.value() != 0) {
                amount
                    .ratcheted(Ratchet::IndivisibleHugePages)
                    .invalid(&format!("{} is not positive integer multiple of {name}", amount.str()));
            }
        }
    }
    for (name, request) in requests.entries() {
        let refuse = |rule: &str, limit| {
            request.reported_at(requests).invalid(&format!("must be {rule} {name} limit of {limit}"))
        };
        match (Quantity::from_json(&limits[name]), can_overcommit(name)) {
            (Some(limit), false) if request.quantity() != limit => refuse("equal to", limit),
            (Some(limit), true) if request.quantity() > limit => refuse("less than or equal to", limit),
            (None, false) => limits.missing("Limit must be set for non overcommitable resources"),
            _ => {}
        }
    }
    requirements.when(has_huge_pages && !has_cpu_or_memory).forbidden("HugePages require cpu or memory");
}

/// The amount of a resource in the `limits` or `requests` at `path`.
pub fn amount(holder: &serde_json::Value, path: &str, name: &str) -> Option<Quantity> {
    Quantity::from_json(&holder.at(path)[name])
}
