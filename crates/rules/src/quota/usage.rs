//! The amounts that one object adds to a quota.

use keelson_primitives::{JsonExt, Quantity};
use serde_json::Value;

use crate::resource_list::{add, pod_total_with, raise};
use crate::{ResourceList, resource_list};

const ONE: Quantity = Quantity::from_value(1);
/// These are counted under their bare name too, which is older than `count/`.
const BARE_COUNTS: [&str; 6] =
    ["configmaps", "persistentvolumeclaims", "replicationcontrollers", "resourcequotas", "secrets", "services"];
const COMPUTE: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];
const PER_STORAGE_CLASS: &str = ".storageclass.storage.k8s.io/";
const PER_DEVICE_CLASS: &str = ".deviceclass.resource.k8s.io/devices";
const DEVICE_CLAIMS: &str = "resourceclaims.resource.k8s.io";
/// A request for all matching devices counts as the most that a claim can be given.
const ALL_DEVICES: i64 = 32;

/// What `object` uses, by the names that a quota may limit.
pub fn usage(resource: &str, object: &Value) -> ResourceList {
    let mut usage = match resource {
        "pods" => of_pod(object),
        "services" => of_service(object),
        "persistentvolumeclaims" => of_volume_claim(object),
        DEVICE_CLAIMS => of_device_claim(object),
        _ => ResourceList::new(),
    };
    usage.insert(format!("count/{resource}"), ONE);
    if BARE_COUNTS.contains(&resource) {
        usage.insert(resource.to_owned(), ONE);
    }
    usage
}

/// Whether objects of `resource` can add to the quota's entry `name`.
pub fn is_counted_in(resource: &str, name: &str) -> bool {
    if let Some(counted) = name.strip_prefix("count/") {
        return counted == resource;
    }
    match resource {
        "pods" => match (name.strip_prefix("requests."), name.strip_prefix("limits.")) {
            (Some(requested), _) => is_native(requested) || is_extended(requested),
            (_, Some(limited)) => COMPUTE.contains(&limited),
            _ => name == "pods" || is_native(name),
        },
        "services" => matches!(name, "services" | "services.nodeports" | "services.loadbalancers"),
        "persistentvolumeclaims" => {
            let name = name.split_once(PER_STORAGE_CLASS).map_or(name, |(_, name)| name);
            matches!(name, "persistentvolumeclaims" | "requests.storage")
        }
        DEVICE_CLAIMS => name.ends_with(PER_DEVICE_CLASS),
        _ => name == resource && BARE_COUNTS.contains(&resource),
    }
}

fn is_native(name: &str) -> bool {
    COMPUTE.contains(&name) || name.starts_with("hugepages-")
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn of_pod(pod: &Value) -> ResourceList {
    if matches!(pod.str_at("status.phase"), "Succeeded" | "Failed") {
        return ResourceList::new();
    }
    let overhead = resource_list(pod.at("spec.overhead"));
    let (mut requests, mut limits) = (held_by_pod(pod, "requests"), held_by_pod(pod, "limits"));
    // What is unlimited stays so.
    let limited = overhead.clone().into_iter().filter(|(name, _)| limits.get(name).is_some_and(|it| !it.is_zero()));
    let limited = limited.collect();
    add(&mut limits, limited);
    add(&mut requests, overhead);

    let mut usage = ResourceList::from([("pods".to_owned(), ONE)]);
    for (name, amount) in requests.into_iter().filter(|(name, _)| is_native(name) || is_extended(name)) {
        usage.insert(format!("requests.{name}"), amount);
        if is_native(&name) {
            usage.insert(name, amount);
        }
    }
    usage.extend(COMPUTE.iter().filter_map(|&name| Some((format!("limits.{name}"), *limits.get(name)?))));
    usage
}

/// During a resize, a container holds the larger of what it has and what it wants.
fn held_by_pod(pod: &Value, side: &str) -> ResourceList {
    let is_infeasible = (pod.items_at("status.conditions").iter())
        .any(|condition| condition.str_at("type") == "PodResizePending" && condition.str_at("reason") == "Infeasible");
    pod_total_with(pod.at("spec"), side, &|container| {
        let mut wanted = resource_list(container.at("resources").at(side));
        let mut statuses = ["status.containerStatuses", "status.initContainerStatuses"]
            .into_iter()
            .flat_map(|list| pod.items_at(list));
        let Some(status) = statuses.find(|it| it.at("name") == container.at("name") && it.has("resources")) else {
            return wanted;
        };
        if is_infeasible {
            wanted.clear();
        }
        raise(&mut wanted, resource_list(status.at("resources").at(side)));
        if side == "requests" {
            raise(&mut wanted, resource_list(status.at("allocatedResources")));
        }
        wanted
    })
}

fn of_service(service: &Value) -> ResourceList {
    let (kind, ports) = (service.str_at("spec.type"), service.items_at("spec.ports"));
    let node_ports = match kind {
        "LoadBalancer" if service.at("spec.allocateLoadBalancerNodePorts") == false => {
            ports.iter().filter(|port| port.has("nodePort")).count()
        }
        "LoadBalancer" | "NodePort" => ports.len(),
        _ => 0,
    };
    ResourceList::from([
        ("services.nodeports".to_owned(), Quantity::from_value(node_ports as i64)),
        ("services.loadbalancers".to_owned(), Quantity::from_value((kind == "LoadBalancer").into())),
    ])
}

fn of_volume_claim(claim: &Value) -> ResourceList {
    let sizes = ["spec.resources.requests.storage", "status.allocatedResources.storage"];
    let size = sizes.into_iter().filter_map(|path| Quantity::from_json(claim.at(path))).max();
    let size = size.map(|size| if size.is_integer() { size } else { Quantity::from_value(size.value()) });
    let mut usage: ResourceList = size.map(|size| ("requests.storage".to_owned(), size)).into_iter().collect();
    let class = crate::storage_class_of(claim);
    if !class.is_empty() {
        usage.insert(format!("{class}{PER_STORAGE_CLASS}persistentvolumeclaims"), ONE);
        usage.extend(size.map(|size| (format!("{class}{PER_STORAGE_CLASS}requests.storage"), size)));
    }
    usage
}

fn of_device_claim(claim: &Value) -> ResourceList {
    let mut usage = ResourceList::new();
    for request in claim.items_at("spec.devices.requests") {
        // Any one of the alternatives may be chosen, so each class is charged its worst case.
        let mut worst = ResourceList::new();
        for option in request.opt_at("exactly").into_iter().chain(request.items_at("firstAvailable")) {
            let count = if option.str_at("allocationMode") == "All" { ALL_DEVICES } else { option.int_at("count") };
            let name = format!("{}{PER_DEVICE_CLASS}", option.str_at("deviceClassName"));
            raise(&mut worst, ResourceList::from([(name, Quantity::from_value(count))]));
        }
        add(&mut usage, worst);
    }
    usage
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_uses_what_it_holds() {
        let pod = |resources| json!({"spec": {"containers": [{"name": "a", "resources": resources}]}});
        let with = |mut object: Value, path, value| {
            object.set_at(path, value);
            object
        };
        let small = pod(json!({"requests": {"cpu": "1"}}));
        let running = json!([{"name": "a", "resources": {"requests": {"cpu": "3"}}}]);
        let ports = json!([{"port": 1, "nodePort": 30000}, {"port": 2}]);
        let options = json!([{"deviceClassName": "g", "count": 2}, {"deviceClassName": "g", "count": 3}]);
        #[rustfmt::skip]
        let cases = [
            ("any kind is counted", "jobs.batch", json!({}), ""),
            ("old names remain", "secrets", json!({}), "secrets=1"),
            ("requests have two names", "pods", small.clone(), "cpu=1 pods=1 requests.cpu=1"),
            ("a finished pod holds nothing", "pods", with(small.clone(), "status.phase", json!("Failed")), ""),
            ("a shrinking pod still holds", "pods", with(small.clone(), "status.containerStatuses", running), "cpu=3 pods=1 requests.cpu=3"),
            ("overhead makes no limit", "pods", with(small, "spec.overhead", json!({"cpu": "1"})), "cpu=2 pods=1 requests.cpu=2"),
            ("extended resources by request", "pods", pod(json!({"requests": {"a.io/x": "2"}, "limits": {"a.io/x": "2", "memory": "1Gi"}})),
                "limits.memory=1Gi pods=1 requests.a.io/x=2"),
            ("node ports", "services", json!({"spec": {"type": "NodePort", "ports": ports}}),
                "services=1 services.loadbalancers=0 services.nodeports=2"),
            ("only chosen node ports", "services", json!({"spec": {"type": "LoadBalancer", "allocateLoadBalancerNodePorts": false, "ports": ports}}),
                "services=1 services.loadbalancers=1 services.nodeports=1"),
            ("storage by class", "persistentvolumeclaims", json!({"spec": {"storageClassName": "s", "resources": {"requests": {"storage": "1Gi"}}}}),
                "persistentvolumeclaims=1 requests.storage=1Gi s.storageclass.storage.k8s.io/persistentvolumeclaims=1 s.storageclass.storage.k8s.io/requests.storage=1Gi"),
            ("the worst alternative", DEVICE_CLAIMS, json!({"spec": {"devices": {"requests": [{"firstAvailable": options}, {"exactly": {"deviceClassName": "g", "allocationMode": "All"}}]}}}),
                "g.deviceclass.resource.k8s.io/devices=35"),
        ];
        for (rule, resource, object, expected) in cases {
            let mut usage = usage(resource, &object);
            assert!(usage.keys().all(|name| is_counted_in(resource, name) && !is_counted_in("leases", name)), "{rule}");
            assert_eq!(usage.remove(&format!("count/{resource}")), Some(ONE), "{rule}");
            let shown: Vec<_> = usage.iter().map(|(name, amount)| format!("{name}={amount}")).collect();
            assert_eq!(shown.join(" "), expected, "{rule}");
        }
    }
}
