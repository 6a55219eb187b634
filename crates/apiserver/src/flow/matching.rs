//! Which requests a FlowSchema takes, and which flow each belongs to.

use keelson_auth::{Access, UserInfo};
use serde::{Deserialize, Deserializer};

/// The `spec` of a FlowSchema.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SchemaSpec {
    pub matching_precedence: i32,
    pub priority_level_configuration: Named,
    distinguisher_method: Option<Distinguisher>,
    #[serde(deserialize_with = "list")]
    rules: Vec<Rule>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Named {
    pub name: String,
    namespace: String,
}

#[derive(Deserialize)]
#[serde(tag = "type")]
enum Distinguisher {
    ByUser,
    ByNamespace,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rule {
    #[serde(deserialize_with = "list")]
    subjects: Vec<Subject>,
    #[serde(deserialize_with = "list")]
    resource_rules: Vec<ResourceRule>,
    #[serde(deserialize_with = "list")]
    non_resource_rules: Vec<PathRule>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all_fields = "camelCase")]
enum Subject {
    User { user: Named },
    Group { group: Named },
    ServiceAccount { service_account: Named },
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResourceRule {
    #[serde(deserialize_with = "list")]
    verbs: Vec<String>,
    #[serde(deserialize_with = "list")]
    api_groups: Vec<String>,
    #[serde(deserialize_with = "list")]
    resources: Vec<String>,
    #[serde(deserialize_with = "list")]
    namespaces: Vec<String>,
    cluster_scope: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PathRule {
    #[serde(deserialize_with = "list")]
    verbs: Vec<String>,
    #[serde(rename = "nonResourceURLs", deserialize_with = "list")]
    paths: Vec<String>,
}

/// Some lists are stored as `null` when they are empty.
fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(input: D) -> Result<Vec<T>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl SchemaSpec {
    pub fn matches(&self, user: &UserInfo, access: &Access<'_>) -> bool {
        self.rules.iter().any(|rule| {
            rule.subjects.iter().any(|subject| subject.is(user))
                && match access.resource {
                    "" => rule.non_resource_rules.iter().any(|paths| paths.covers(access)),
                    _ => rule.resource_rules.iter().any(|resources| resources.covers(access)),
                }
        })
    }

    /// What tells this request's flow from the schema's other flows.
    pub fn distinguisher<'a>(&self, user: &'a UserInfo, access: &Access<'a>) -> &'a str {
        match self.distinguisher_method {
            Some(Distinguisher::ByUser) => &user.name,
            Some(Distinguisher::ByNamespace) => access.namespace,
            None => "",
        }
    }
}

fn admits(pattern: &str, value: &str) -> bool {
    pattern == "*" || pattern == value
}

fn any_admits(patterns: &[String], value: &str) -> bool {
    patterns.iter().any(|pattern| admits(pattern, value))
}

impl Subject {
    fn is(&self, caller: &UserInfo) -> bool {
        match self {
            Self::User { user } => admits(&user.name, &caller.name),
            Self::Group { group } => group.name == "*" || caller.is_in(&group.name),
            Self::ServiceAccount { service_account: wanted } => {
                let account = caller.name.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
                account.is_some_and(|(namespace, name)| namespace == wanted.namespace && admits(&wanted.name, name))
            }
        }
    }
}

impl ResourceRule {
    fn covers(&self, access: &Access<'_>) -> bool {
        let names_resource = |pattern: &String| {
            pattern == "*" || pattern.split_once('/').unwrap_or((pattern, "")) == (access.resource, access.subresource)
        };
        any_admits(&self.verbs, access.verb)
            && any_admits(&self.api_groups, access.group)
            && self.resources.iter().any(names_resource)
            && if access.namespace.is_empty() {
                self.cluster_scope
            } else {
                any_admits(&self.namespaces, access.namespace)
            }
    }
}

impl PathRule {
    /// As upstream, `/a` covers what lies below it even without a wildcard.
    fn covers(&self, access: &Access<'_>) -> bool {
        let names_path = |pattern: &String| {
            let folder = pattern.trim_end_matches('*').trim_end_matches('/');
            admits(pattern, access.path) || access.path.strip_prefix(folder).is_some_and(|rest| rest.starts_with('/'))
        };
        any_admits(&self.verbs, access.verb) && self.paths.iter().any(names_path)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn schema(subject: Value) -> SchemaSpec {
        let resources =
            json!({"verbs": ["get"], "apiGroups": [""], "resources": ["pods", "nodes/status"], "namespaces": ["*"]});
        let paths = json!({"verbs": ["*"], "nonResourceURLs": ["/a", "/b/*"]});
        let rule = json!({"subjects": [subject], "resourceRules": [resources], "nonResourceRules": [paths]});
        serde_json::from_value(json!({"rules": [rule]})).unwrap()
    }

    #[test]
    fn subjects() {
        let account = |name| json!({"kind": "ServiceAccount", "serviceAccount": {"namespace": "a", "name": name}});
        #[rustfmt::skip]
        let cases = [
            (json!({"kind": "User", "user": {"name": "ann"}}),            "ann",                        true),
            (json!({"kind": "User", "user": {"name": "ann"}}),            "anna",                       false),
            (json!({"kind": "Group", "group": {"name": "system:nodes"}}), "system:node:a",              true),
            (json!({"kind": "Group", "group": {"name": "system:nodes"}}), "ann",                        false),
            (account("*"),                                                "system:serviceaccount:a:b",  true),
            (account("*"),                                                "system:serviceaccount:ab:b", false),
            (account("c"),                                                "system:serviceaccount:a:b",  false),
        ];
        let access = Access { verb: "get", path: "/a", ..Access::default() };
        for (subject, name, expected) in cases {
            assert_eq!(schema(subject).matches(&UserInfo::named(name), &access), expected, "{name}");
        }
    }

    #[test]
    fn requests() {
        let pod = Access { verb: "get", resource: "pods", namespace: "a", ..Access::default() };
        let path = |path| Access { verb: "post", path, ..Access::default() };
        #[rustfmt::skip]
        let cases = [
            ("a listed resource",                   pod,                                                        true),
            ("another verb",                        Access { verb: "list", ..pod },                             false),
            ("another group",                       Access { group: "apps", ..pod },                            false),
            ("a subresource must be listed",        Access { subresource: "status", ..pod },                    false),
            ("a listed subresource",                Access { resource: "nodes", subresource: "status", ..pod }, true),
            ("every namespace is not the cluster",  Access { namespace: "", ..pod },                            false),
            ("a path",                              path("/a"),                                                 true),
            ("below a path",                        path("/a/x"),                                               true),
            ("a longer name",                       path("/ax"),                                                false),
            ("below a wildcard",                    path("/b/x"),                                               true),
            ("the folder of a wildcard",            path("/b"),                                                 false),
        ];
        let schema = schema(json!({"kind": "User", "user": {"name": "*"}}));
        for (rule, access, expected) in cases {
            assert_eq!(schema.matches(&UserInfo::named("ann"), &access), expected, "{rule}");
        }
    }
}
