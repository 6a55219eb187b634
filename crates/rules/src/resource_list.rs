//! Resource lists as exact quantities, for rules whose messages and status repeat the user's units.

use std::collections::BTreeMap;

use keelson_primitives::{JsonExt, Quantity};
use serde_json::Value;

/// Quantities by resource name. Unlike in [`Resources`](crate::Resources), absent differs from zero.
pub type ResourceList = BTreeMap<String, Quantity>;

/// Reads a JSON map of quantities.
pub fn resource_list(list: &Value) -> ResourceList {
    list.entries_at("").filter_map(|(name, amount)| Some((name.to_owned(), Quantity::from_json(amount)?))).collect()
}

/// Adds each amount of `more` to `total`.
pub(crate) fn add(total: &mut ResourceList, more: ResourceList) {
    for (name, amount) in more {
        total.entry(name).and_modify(|sum| *sum += amount).or_insert(amount);
    }
}

/// Raises each amount of `list` to at least that of `floor`.
pub(crate) fn raise(list: &mut ResourceList, floor: ResourceList) {
    for (name, amount) in floor {
        list.entry(name).and_modify(|own| *own = amount.max(*own)).or_insert(amount);
    }
}

/// What a pod's spec asks for at its peak, without overhead. `side` is `requests` or `limits`.
pub fn pod_total(spec: &Value, side: &str) -> ResourceList {
    pod_total_with(spec, side, &|container| resource_list(container.at("resources").at(side)))
}

/// [`pod_total`], with the amounts of each container given by `amounts`.
pub(crate) fn pod_total_with(spec: &Value, side: &str, amounts: &dyn Fn(&Value) -> ResourceList) -> ResourceList {
    let (mut running, mut peak) = (ResourceList::new(), ResourceList::new());
    for container in spec.items_at("initContainers") {
        if container.str_at("restartPolicy") == "Always" {
            add(&mut running, amounts(container));
        } else {
            let mut during = amounts(container);
            add(&mut during, running.clone());
            raise(&mut peak, during);
        }
    }
    let mut total = ResourceList::new();
    spec.items_at("containers").iter().for_each(|container| add(&mut total, amounts(container)));
    add(&mut total, running);
    raise(&mut total, peak);
    total.extend(resource_list(spec.at("resources").at(side)));
    total
}
