//! Role-based access control: an index of roles and bindings, and the decision made from it.

mod coverage;
mod rule;

use std::collections::{HashMap, HashSet};
use std::fmt;

use serde::Deserialize;

pub use self::rule::Rule;
use self::rule::null_as_empty;
use crate::user::SERVICE_ACCOUNT_PREFIX;
use crate::{Access, UserInfo};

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
    subject: Reference,
}

/// A role that a user holds through a binding. It displays as the binding, the role and the subject.
pub struct Held<'a> {
    /// The binding's namespace.
    namespace: &'a str,
    grant: &'a Grant,
    rules: Option<&'a [Rule]>,
}

impl<'a> Held<'a> {
    /// The role's rules; none if there is no such role.
    pub fn rules(&self) -> &'a [Rule] {
        self.rules.unwrap_or_default()
    }

    /// What is wrong with the binding, if its role does not exist.
    pub fn fault(&self) -> Option<String> {
        let kind = if self.grant.cluster_role { "clusterrole" } else { "role" };
        self.rules.is_none().then(|| format!("{kind}.rbac.authorization.k8s.io {:?} not found", self.grant.role))
    }
}

impl fmt::Display for Held<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Grant { binding, role, cluster_role, subject } = self.grant;
        match self.namespace {
            "" => write!(out, "ClusterRoleBinding {binding:?}"),
            namespace => write!(out, "RoleBinding \"{binding}/{namespace}\""),
        }?;
        write!(out, " of {} {role:?} to {} ", if *cluster_role { "ClusterRole" } else { "Role" }, subject.kind)?;
        match subject.kind.as_str() {
            "ServiceAccount" => write!(out, "\"{}/{}\"", subject.name, subject.namespace),
            _ => write!(out, "{:?}", subject.name),
        }
    }
}

/// The roles and bindings of one namespace, or those of the whole cluster.
#[derive(Debug, Default)]
struct Scope {
    roles: HashMap<String, Vec<Rule>>,
    bindings: HashSet<String>,
    users: HashMap<String, Vec<Grant>>,
    groups: HashMap<String, Vec<Grant>>,
}

impl Scope {
    fn is_empty(&self) -> bool {
        self.roles.is_empty() && self.bindings.is_empty()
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
            // Only a known binding is searched for, so that loading them all takes linear time.
            if scope.bindings.remove(name) {
                for subjects in [&mut scope.users, &mut scope.groups] {
                    subjects.retain(|_, grants| {
                        grants.retain(|grant| grant.binding != name);
                        !grants.is_empty()
                    });
                }
            }
            let Some(binding) = json.and_then(|json| serde_json::from_slice::<Binding>(json).ok()) else { return };
            scope.bindings.insert(name.to_owned());
            for mut subject in binding.subjects {
                let (subjects, key) = match subject.kind.as_str() {
                    "User" => (&mut scope.users, subject.name.clone()),
                    "Group" => (&mut scope.groups, subject.name.clone()),
                    "ServiceAccount" => {
                        if subject.namespace.is_empty() {
                            subject.namespace = namespace.to_owned();
                        }
                        (&mut scope.users, format!("{SERVICE_ACCOUNT_PREFIX}{}:{}", subject.namespace, subject.name))
                    }
                    _ => continue,
                };
                let Reference { kind, name: role, .. } = &binding.role_ref;
                let grant = Grant {
                    binding: name.to_owned(),
                    role: role.clone(),
                    cluster_role: kind == "ClusterRole",
                    subject,
                };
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

    /// The rules of a Role, or with no namespace of a ClusterRole.
    pub fn role(&self, namespace: &str, name: &str) -> Option<&[Rule]> {
        self.scopes.get(namespace)?.roles.get(name).map(Vec::as_slice)
    }

    /// The roles that `user` holds throughout the cluster, and then those held in `namespace`.
    pub fn held<'a>(&'a self, user: &'a UserInfo, namespace: &'a str) -> impl Iterator<Item = Held<'a>> {
        let homes = std::iter::once("").chain(Some(namespace).filter(|namespace| !namespace.is_empty()));
        homes.flat_map(move |namespace| {
            self.scopes.get(namespace).into_iter().flat_map(|scope| scope.grants_of(user)).map(move |grant| {
                let rules = self.role(if grant.cluster_role { "" } else { namespace }, &grant.role);
                Held { namespace, grant, rules }
            })
        })
    }

    /// A binding that gives `user` a rule that covers `access`.
    pub fn permit<'a>(&'a self, user: &'a UserInfo, access: &Access<'a>) -> Option<Held<'a>> {
        self.held(user, access.namespace).find(|held| held.rules().iter().any(|rule| rule.allows(access)))
    }

    /// Whether some binding gives `user` a rule that covers `access`.
    pub fn allows(&self, user: &UserInfo, access: &Access<'_>) -> bool {
        self.permit(user, access).is_some()
    }

    /// Describes the parts of `wanted` that `user` does not hold in `namespace`; a long list is cut short.
    pub fn not_held(&self, user: &UserInfo, namespace: &str, wanted: &[Rule]) -> Vec<String> {
        let held: Vec<_> = self.held(user, namespace).flat_map(|held| held.rules()).collect();
        coverage::gaps(&held, wanted)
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
