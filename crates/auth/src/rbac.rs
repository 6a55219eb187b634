//! Role-based access control: an index of roles and bindings, and the decision made from it.

use std::collections::HashMap;

use serde::{Deserialize, Deserializer};

use crate::user::SERVICE_ACCOUNT_PREFIX;
use crate::{Access, UserInfo};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    #[serde(deserialize_with = "null_as_empty")]
    verbs: Vec<String>,
    api_groups: Vec<String>,
    resources: Vec<String>,
    resource_names: Vec<String>,
    #[serde(rename = "nonResourceURLs")]
    paths: Vec<String>,
}

impl Rule {
    fn allows(&self, access: &Access<'_>) -> bool {
        let covers = |listed: &[String], wanted: &str| listed.iter().any(|item| item == "*" || item == wanted);
        if !covers(&self.verbs, access.verb) {
            return false;
        }
        if access.resource.is_empty() {
            return self.paths.iter().any(|path| {
                path == access.path || (path.ends_with('*') && access.path.starts_with(path.trim_end_matches('*')))
            });
        }
        let resource_matches = |listed: &String| match listed.split_once('/') {
            Some((resource, subresource)) => {
                !subresource.is_empty()
                    && subresource == access.subresource
                    && (resource == "*" || resource == access.resource)
            }
            None => listed == "*" || (listed == access.resource && access.subresource.is_empty()),
        };
        covers(&self.api_groups, access.group)
            && self.resources.iter().any(resource_matches)
            && (self.resource_names.is_empty() || self.resource_names.iter().any(|name| name == access.name))
    }
}

fn null_as_empty<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Role {
    #[serde(deserialize_with = "null_as_empty")]
    rules: Vec<Rule>,
}

/// A binding's subject or role.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Reference {
    kind: String,
    name: String,
    namespace: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Binding {
    subjects: Vec<Reference>,
    role_ref: Reference,
}

/// One subject's share of a binding.
#[derive(Debug)]
struct Grant {
    binding: String,
    role: String,
    cluster_role: bool,
}

/// The roles and bindings of one namespace, or those of the whole cluster.
#[derive(Debug, Default)]
struct Scope {
    roles: HashMap<String, Vec<Rule>>,
    users: HashMap<String, Vec<Grant>>,
    groups: HashMap<String, Vec<Grant>>,
}

impl Scope {
    fn is_empty(&self) -> bool {
        self.roles.is_empty() && self.users.is_empty() && self.groups.is_empty()
    }

    fn grants_of<'a>(&'a self, user: &'a UserInfo) -> impl Iterator<Item = &'a Grant> {
        let by_group = user.groups.iter().filter_map(|group| self.groups.get(group));
        self.users.get(&user.name).into_iter().chain(by_group).flatten()
    }
}

/// All roles and bindings, indexed by subject. An empty namespace stands for the cluster.
///
/// An object that cannot be read grants nothing.
#[derive(Debug, Default)]
pub struct Rbac {
    scopes: HashMap<String, Scope>,
}

impl Rbac {
    /// Records the JSON of a Role or ClusterRole, or with `None` its removal.
    pub fn set_role(&mut self, namespace: &str, name: &str, json: Option<&[u8]>) {
        self.edit(namespace, |scope| match json.and_then(|json| serde_json::from_slice::<Role>(json).ok()) {
            Some(role) => drop(scope.roles.insert(name.to_owned(), role.rules)),
            None => drop(scope.roles.remove(name)),
        });
    }

    /// Records the JSON of a RoleBinding or ClusterRoleBinding, or with `None` its removal.
    pub fn set_binding(&mut self, namespace: &str, name: &str, json: Option<&[u8]>) {
        self.edit(namespace, |scope| {
            for subjects in [&mut scope.users, &mut scope.groups] {
                subjects.retain(|_, grants| {
                    grants.retain(|grant| grant.binding != name);
                    !grants.is_empty()
                });
            }
            let Some(binding) = json.and_then(|json| serde_json::from_slice::<Binding>(json).ok()) else { return };
            for subject in binding.subjects {
                let (subjects, key) = match subject.kind.as_str() {
                    "User" => (&mut scope.users, subject.name),
                    "Group" => (&mut scope.groups, subject.name),
                    "ServiceAccount" => {
                        let home = if subject.namespace.is_empty() { namespace } else { &subject.namespace };
                        (&mut scope.users, format!("{SERVICE_ACCOUNT_PREFIX}{home}:{}", subject.name))
                    }
                    _ => continue,
                };
                let Reference { kind, name: role, .. } = &binding.role_ref;
                let grant = Grant { binding: name.to_owned(), role: role.clone(), cluster_role: kind == "ClusterRole" };
                subjects.entry(key).or_default().push(grant);
            }
        });
    }

    fn edit(&mut self, namespace: &str, change: impl FnOnce(&mut Scope)) {
        let scope = self.scopes.entry(namespace.to_owned()).or_default();
        change(scope);
        if scope.is_empty() {
            self.scopes.remove(namespace);
        }
    }

    /// Whether some binding gives `user` a rule that covers `access`.
    pub fn allows(&self, user: &UserInfo, access: &Access<'_>) -> bool {
        let cluster = self.scopes.get("");
        let local = self.scopes.get(access.namespace).filter(|_| !access.namespace.is_empty());
        cluster.into_iter().chain(local).any(|scope| {
            scope.grants_of(user).any(|grant| {
                let home = if grant.cluster_role { cluster } else { Some(scope) };
                let rules = home.and_then(|home| home.roles.get(&grant.role));
                rules.is_some_and(|rules| rules.iter().any(|rule| rule.allows(access)))
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn bytes(value: Value) -> Vec<u8> {
        value.to_string().into_bytes()
    }

    fn on<'a>(verb: &'a str, resource: &'a str, subresource: &'a str, name: &'a str) -> Access<'a> {
        Access { verb, resource, subresource, name, namespace: "team", ..Access::default() }
    }

    fn at(path: &str) -> Access<'_> {
        Access { verb: "get", path, ..Access::default() }
    }

    #[test]
    fn a_rule_covers_what_it_lists() {
        let pods = json!({"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]});
        let logs = json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*/log"]});
        let named = json!({"verbs": ["*"], "apiGroups": [""], "resources": ["*"], "resourceNames": ["a"]});
        let paths = json!({"verbs": ["get"], "nonResourceURLs": ["/api/*", "/version"]});
        #[rustfmt::skip]
        let cases = [
            ("listed verb",             &pods,  on("get", "pods", "", "a"),    true),
            ("other verb",              &pods,  on("list", "pods", "", ""),    false),
            ("subresource is separate", &pods,  on("get", "pods", "log", "a"), false),
            ("any resource's log",      &logs,  on("get", "pods", "log", "a"), true),
            ("not the resource itself", &logs,  on("get", "pods", "", "a"),    false),
            ("listed name",             &named, on("get", "pods", "log", "a"), true),
            ("a list has no name",      &named, on("list", "pods", "", ""),    false),
            ("resources are not paths", &named, at("/version"),                false),
            ("path prefix",             &paths, at("/api/v1"),                 true),
            ("exact path",              &paths, at("/version/x"),              false),
        ];
        for (case, rule, access, expected) in cases {
            assert_eq!(Rule::deserialize(rule).unwrap().allows(&access), expected, "{case}");
        }
    }

    #[test]
    fn a_role_binding_holds_in_its_namespace_until_removed() {
        let mut rbac = Rbac::default();
        let role = json!({"rules": [{"verbs": ["get"], "apiGroups": [""], "resources": ["pods"]}]});
        let binding = json!({
            "roleRef": {"kind": "ClusterRole", "name": "reader"},
            "subjects": [{"kind": "ServiceAccount", "name": "bot"}],
        });
        rbac.set_role("", "reader", Some(&bytes(role)));
        rbac.set_binding("team", "readers", Some(&bytes(binding)));

        let (bot, access) = (UserInfo::named("system:serviceaccount:team:bot"), on("get", "pods", "", "a"));
        assert!(rbac.allows(&bot, &access));
        assert!(!rbac.allows(&bot, &Access { namespace: "other", ..access }));
        assert!(!rbac.allows(&bot, &Access { namespace: "", ..access }));
        assert!(!rbac.allows(&UserInfo::named("system:serviceaccount:other:bot"), &access));

        rbac.set_binding("team", "readers", None);
        assert!(!rbac.allows(&bot, &access));
    }
}
