//! The cluster roles and bindings that every cluster starts with, under upstream's names.

use serde_json::{Value, json};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";

/// Who holds a default role.
#[derive(Clone, Copy)]
enum Holder {
    Groups(&'static [&'static str]),
    /// The user named like the role.
    User,
    /// As `User`, for a user with another name.
    NamedUser(&'static str),
    /// The service account in `kube-system` that is named like the role's last part.
    Controller,
}

/// A rule: verbs, API groups (`core` is the empty one) and resources, each separated by spaces.
/// Without groups, the resources are URL paths.
type Rule = (&'static str, &'static str, &'static str);

const READ: &str = "get list watch";
const EVENTS: Rule = ("create patch update", "core events.k8s.io", "events");
const AUTHENTICATED: Holder = Holder::Groups(&["system:authenticated"]);

#[rustfmt::skip]
const ROLES: &[(&str, Holder, &[Rule])] = &[
    ("cluster-admin", Holder::Groups(&["system:masters"]), &[("*", "*", "*"), ("*", "", "*")]),
    ("system:discovery", AUTHENTICATED, &[
        ("get", "", "/api /api/* /apis /apis/* /healthz /livez /openapi /openapi/* /readyz /version /version/"),
    ]),
    ("system:basic-user", AUTHENTICATED, &[
        ("create", "authorization.k8s.io", "selfsubjectaccessreviews selfsubjectrulesreviews"),
        ("create", "authentication.k8s.io", "selfsubjectreviews"),
    ]),
    ("system:public-info-viewer", Holder::Groups(&["system:authenticated", "system:unauthenticated"]), &[
        ("get", "", "/healthz /livez /readyz /version /version/"),
    ]),
    ("system:node", Holder::Groups(&["system:nodes"]), &[
        ("create get list patch update watch", "core", "nodes"),
        ("patch update", "core", "nodes/status pods/status"),
        ("create delete get list watch", "core", "pods"),
        ("create", "core", "pods/eviction serviceaccounts/token"),
        (READ, "core", "configmaps secrets services"),
        ("get", "core", "endpoints persistentvolumeclaims persistentvolumes serviceaccounts"),
        ("create delete get patch update", "coordination.k8s.io", "leases"),
        (READ, "node.k8s.io", "runtimeclasses"),
        EVENTS,
    ]),
    ("system:node-proxier", Holder::NamedUser("system:kube-proxy"), &[
        ("list watch", "core", "endpoints services"),
        (READ, "core", "nodes"),
        ("list watch", "discovery.k8s.io", "endpointslices"),
        ("list watch", "networking.k8s.io", "servicecidrs"),
        EVENTS,
    ]),
    ("system:kube-scheduler", Holder::User, &[
        (READ, "core", "namespaces nodes persistentvolumeclaims persistentvolumes replicationcontrollers services"),
        ("delete get list watch", "core", "pods"),
        ("create", "core", "bindings pods/binding"),
        ("patch update", "core", "pods/status"),
        (READ, "apps", "replicasets statefulsets"),
        (READ, "policy", "poddisruptionbudgets"),
        EVENTS,
    ]),
    ("system:kube-controller-manager", Holder::User, &[
        ("list watch", "*", "*"),
        ("get", "core", "configmaps namespaces secrets serviceaccounts"),
        EVENTS,
    ]),
    ("system:controller:deployment-controller", Holder::Controller, &[
        ("get list update watch", "apps", "deployments"),
        ("update", "apps", "deployments/finalizers deployments/status"),
        ("create delete get list patch update watch", "apps", "replicasets"),
        ("get list update watch", "core", "pods"),
        EVENTS,
    ]),
    ("system:controller:replicaset-controller", Holder::Controller, &[
        ("get list update watch", "apps", "replicasets"),
        ("update", "apps", "replicasets/finalizers replicasets/status"),
        ("create delete list patch watch", "core", "pods"),
        EVENTS,
    ]),
    ("system:controller:endpointslice-controller", Holder::Controller, &[
        (READ, "core", "nodes pods services"),
        ("update", "core", "services/finalizers"),
        ("create delete get list update", "discovery.k8s.io", "endpointslices"),
        EVENTS,
    ]),
    ("system:controller:generic-garbage-collector", Holder::Controller, &[
        ("delete get list patch update watch", "*", "*"),
        EVENTS,
    ]),
    ("system:controller:namespace-controller", Holder::Controller, &[
        ("delete get list watch", "core", "namespaces"),
        ("update", "core", "namespaces/finalize namespaces/status"),
        ("delete deletecollection get list watch", "*", "*"),
    ]),
    ("system:controller:service-account-controller", Holder::Controller, &[
        ("create", "core", "serviceaccounts"),
        EVENTS,
    ]),
    ("system:controller:root-ca-cert-publisher", Holder::Controller, &[
        ("create update", "core", "configmaps"),
        EVENTS,
    ]),
];

/// The default ClusterRoles, each with the ClusterRoleBinding that hands it out.
pub fn default_policy() -> impl Iterator<Item = (Value, Value)> {
    ROLES.iter().map(|&(name, holder, rules)| {
        let mut role = object("ClusterRole", name);
        role["rules"] = rules.iter().map(rule).collect();
        let mut binding = object("ClusterRoleBinding", name);
        binding["roleRef"] = reference("ClusterRole", name);
        binding["subjects"] = match holder {
            Holder::Groups(groups) => groups.iter().map(|group| reference("Group", group)).collect(),
            Holder::User => json!([reference("User", name)]),
            Holder::NamedUser(user) => json!([reference("User", user)]),
            Holder::Controller => {
                json!([{"kind": "ServiceAccount", "namespace": "kube-system", "name": name.rsplit(':').next()}])
            }
        };
        (role, binding)
    })
}

fn object(kind: &str, name: &str) -> Value {
    json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": kind,
        "metadata": {
            "name": name,
            "labels": {"kubernetes.io/bootstrapping": "rbac-defaults"},
            "annotations": {"rbac.authorization.kubernetes.io/autoupdate": "true"},
        },
    })
}

fn reference(kind: &str, name: &str) -> Value {
    json!({"apiGroup": RBAC_GROUP, "kind": kind, "name": name})
}

fn rule(&(verbs, groups, resources): &Rule) -> Value {
    let words = |text: &str| text.split(' ').map(|word| if word == "core" { "" } else { word }).collect::<Value>();
    match groups {
        "" => json!({"verbs": words(verbs), "nonResourceURLs": words(resources)}),
        _ => json!({"verbs": words(verbs), "apiGroups": words(groups), "resources": words(resources)}),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Access, Rbac, UserInfo};

    #[test]
    fn components_hold_their_own_role_only() {
        let mut rbac = Rbac::default();
        for (role, binding) in default_policy() {
            let name = role["metadata"]["name"].as_str().unwrap();
            rbac.set_role("", name, Some(role.to_string().as_bytes()));
            rbac.set_binding("", name, Some(binding.to_string().as_bytes()));
        }
        let bind = Access { verb: "create", resource: "pods", subresource: "binding", ..Access::default() };
        let create = Access { subresource: "", ..bind };
        let discover = Access { verb: "get", path: "/apis/apps/v1", ..Access::default() };
        let replica_sets = "system:serviceaccount:kube-system:replicaset-controller";
        #[rustfmt::skip]
        let cases = [
            ("system:kube-scheduler", bind,     true),
            ("system:kube-scheduler", create,   false),
            (replica_sets,            create,   true),
            (replica_sets,            bind,     false),
            ("anyone",                discover, true),
            ("anyone",                create,   false),
        ];
        for (user, access, expected) in cases {
            assert_eq!(rbac.allows(&UserInfo::named(user), &access), expected, "{user} {access:?}");
        }
    }
}
