//! The `rbac.authorization.k8s.io` group: roles and their bindings.

use keelson_primitives::{JsonExt, names};
use serde_json::Value;

use crate::defaults::Defaults;
use crate::validation::selector::validate_label_selector;
use crate::{Column, Context, Field, Resource, Strategy, table};

const GROUP: &str = "rbac.authorization.k8s.io";

pub const RESOURCES: &[Resource] = &[CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, ROLE_BINDINGS, ROLES];

const ROLES: Resource = resource("Role", "roles", &Role { namespaced: true });
const CLUSTER_ROLES: Resource =
    Resource { namespaced: false, ..resource("ClusterRole", "clusterroles", &Role { namespaced: false }) };
const ROLE_BINDINGS: Resource =
    Resource { columns: BINDING_COLUMNS, ..resource("RoleBinding", "rolebindings", &Binding { namespaced: true }) };
const CLUSTER_ROLE_BINDINGS: Resource = Resource {
    namespaced: false,
    columns: BINDING_COLUMNS,
    ..resource("ClusterRoleBinding", "clusterrolebindings", &Binding { namespaced: false })
};

const fn resource(kind: &'static str, plural: &'static str, strategy: &'static dyn Strategy) -> Resource {
    Resource {
        allow_create_on_update: true,
        name_format: names::path_segment,
        ..Resource::new((GROUP, "v1"), kind, plural, strategy)
    }
}

const BINDING_COLUMNS: &[Column] = &[
    Column::NAME,
    Column::text("Role", "The role that is granted.", |binding| {
        format!("{}/{}", binding.str_at("roleRef.kind"), binding.str_at("roleRef.name"))
    }),
    Column::AGE,
    Column::text("Users", "The users that get the role.", |binding| subjects(binding, "User")).wide(),
    Column::text("Groups", "The groups that get the role.", |binding| subjects(binding, "Group")).wide(),
    Column::text("ServiceAccounts", "The service accounts that get the role.", |b| subjects(b, "ServiceAccount"))
        .wide(),
];

fn subjects(binding: &Value, kind: &str) -> String {
    let name = |subject: &Value| match kind {
        "ServiceAccount" => format!("{}/{}", subject.str_at("namespace"), subject.str_at("name")),
        _ => subject.str_at("name").to_owned(),
    };
    table::join(binding.items_at("subjects").iter().filter(|subject| subject.str_at("kind") == kind).map(name), ", ")
}

struct Role {
    namespaced: bool,
}

impl Strategy for Role {
    fn validate(&self, role: Field, _: Context) {
        for rule in role.each("rules") {
            rule.field("verbs").require("verbs must contain at least one value");
            if let Some(urls) = rule.child("nonResourceURLs") {
                let mixed = ["apiGroups", "resources", "resourceNames"].iter().any(|name| rule.has(name));
                urls.must(!self.namespaced, "namespaced rules cannot apply to non-resource URLs")
                    .must(!mixed, "rules cannot apply to both regular resources and non-resource URLs");
            } else {
                rule.field("apiGroups").require("resource rules must supply at least one api group");
                rule.field("resources").require("resource rules must supply at least one resource");
            }
        }
        let selectors = role.optional("aggregationRule").field("clusterRoleSelectors");
        for selector in
            selectors.require("at least one clusterRoleSelector required if aggregationRule is non-nil").items()
        {
            selector.must(selector.passes(validate_label_selector), "invalid label selector");
        }
    }
}

struct Binding {
    namespaced: bool,
}

impl Strategy for Binding {
    fn default(&self, binding: &mut Value) {
        binding.or_set_text("roleRef.apiGroup", GROUP).each("subjects", |subject| {
            if matches!(subject.str_at("kind"), "User" | "Group") {
                subject.or_set_text("apiGroup", GROUP);
            }
        });
    }

    fn validate(&self, binding: Field, _: Context) {
        let role = binding.field("roleRef");
        role.field("apiGroup").one_of(&[GROUP]);
        role.field("kind").one_of(if self.namespaced { &["Role", "ClusterRole"] } else { &["ClusterRole"] });
        role.required("name").format(names::path_segment);
        for subject in binding.each("subjects") {
            let name = subject.required("name");
            match subject.str_at("kind") {
                "ServiceAccount" => {
                    name.dns_subdomain();
                    subject.field("apiGroup").one_of(&[""]);
                    subject.when(!self.namespaced).required("namespace");
                }
                "User" | "Group" => _ = subject.field("apiGroup").one_of(&[GROUP]),
                _ => subject.field("kind").not_supported(&["ServiceAccount", "User", "Group"]),
            }
        }
    }

    fn validate_update(&self, binding: Field, old: &Value, context: Context) {
        self.validate(binding, context);
        binding.field("roleRef").if_changed(old.at("roleRef")).invalid("cannot change roleRef");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{check_creates, check_updates, create, row};
    use serde_json::json;

    #[test]
    fn role_rules() {
        let role = json!({"metadata": {"name": "a:b"}, "rules": [{"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}]});
        let urls = json!({"verbs": ["get"], "nonResourceURLs": ["/"]});
        #[rustfmt::skip]
        check_creates(&ROLES, role.clone(), &[
            ("/rules/0", json!({}),    &["rules[0].apiGroups Required", "rules[0].resources Required", "rules[0].verbs Required"]),
            ("/rules/0", urls.clone(), &["rules[0].nonResourceURLs Invalid"]),
        ]);
        #[rustfmt::skip]
        check_creates(&CLUSTER_ROLES, role, &[
            ("/rules/0",         urls,      &[]),
            ("/aggregationRule", json!({}), &["aggregationRule.clusterRoleSelectors Required"]),
        ]);
    }

    #[test]
    fn binding_rules() {
        let binding =
            json!({"roleRef": {"kind": "ClusterRole", "name": "view"}, "subjects": [{"kind": "User", "name": "u"}]});
        #[rustfmt::skip]
        check_creates(&CLUSTER_ROLE_BINDINGS, binding.clone(), &[
            ("/roleRef/kind",    json!("Role"),           &["roleRef.kind NotSupported"]),
            ("/subjects/0/kind", json!("ServiceAccount"), &["subjects[0].namespace Required"]),
        ]);
        let stored = create(&ROLE_BINDINGS, binding);
        check_updates(&ROLE_BINDINGS, &stored, "", &[("/roleRef/name", json!("edit"), &["roleRef Invalid"])]);
        assert_eq!(row(&ROLE_BINDINGS, &stored), "a|ClusterRole/view|5m|u||");
    }
}
